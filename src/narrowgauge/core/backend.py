"""Which implementation an operation takes on a device."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from narrowgauge.core.errors import check_choice
from narrowgauge.core.switch import Switch
from narrowgauge.runtime.compat.lookup import warn_once
from narrowgauge.runtime.op import SHAPES_ONLY

# Each back end, slowest first, and the name of its module in an operation's package.
_MODULES = {"reference": "reference", "triton": "portable", "hopper": "hopper"}
BACKENDS = tuple(_MODULES)

forced_backend = Switch()


class Choice(NamedTuple):
    backend: str
    reason: str


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "reference", "triton" or "hopper" inside the block, in every thread.

    A backward pass takes the back end of its forward pass, except for what checkpointing recomputes. An
    operation raises if the forced back end cannot run on its tensors' device.
    """
    check_choice("backend", name, BACKENDS)
    with forced_backend.set_to(name):
        yield


def choose_backend(device: torch.device) -> str:
    """The back end for tensors on `device`: the forced one, or else the fastest."""
    return _resolve(device, forced_backend.value)


@functools.cache
def implementation(package: str, backend: str) -> Any:
    """An operation's module for a back end. Imported on first use, so that only kernels need Triton.

    Its functions fill outputs that they are given, so for a fake they need do nothing.
    """
    if backend == SHAPES_ONLY:
        return _NoKernels()
    return importlib.import_module(f"{package}.{_MODULES[backend]}")


@functools.cache
def capability(device: torch.device) -> int:
    """The compute capability of an NVIDIA GPU, as in 90; 0 for any other device.

    If Triton is told to generate another card's code, it is that card's.
    """
    if device.type != "cuda" or torch.version.hip is not None:
        return 0
    if override := os.environ.get("TRITON_OVERRIDE_ARCH"):
        return int(override.removeprefix("sm"))
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def fastest_backend(device: torch.device) -> Choice:
    arch = capability(device)
    if arch == 0:
        return Choice("reference", f"{device} is not an NVIDIA GPU")
    if arch < 80:
        return Choice("reference", f"the kernels need sm_80 or later, and {device} is sm_{arch}")
    if not _has_triton():
        return Choice("reference", "Triton is not installed")
    if arch == 90:
        from narrowgauge.runtime.compat import gluon

        if (missing := gluon.find_obstacle()) is not None:
            warn_once(missing.path, missing.cost)
            return Choice("triton", str(missing))
        return Choice("hopper", f"{device} is sm_90")
    return Choice("triton", f"the Gluon kernels need sm_90, and {device} is sm_{arch}")


@torch.compiler.assume_constant_result
def _resolve(device: torch.device, forced: str | None) -> str:
    fastest, reason = fastest_backend(device)
    if forced is None:
        return fastest
    if BACKENDS.index(forced) <= BACKENDS.index(fastest) or (forced == "triton" and _is_interpreting()):
        return forced
    raise RuntimeError(f"the {forced!r} back end cannot run here: {reason}")


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _is_interpreting() -> bool:
    return _has_triton() and bool(importlib.import_module("triton").knobs.runtime.interpret)
