"""Triton's calling convention, from a compiled kernel down to the bytes that the driver is handed."""

import ctypes
import inspect
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from narrowgauge.runtime.compat.lookup import MissingName, required, warn_once

_INTEGERS = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q"}
_TENSOR_MAP_BYTES = 128
# Triton ends every kernel's parameters with two pointers to scratch memory, which ours never use.
_NO_SCRATCH = [bytes(8)] * 2
_NO_GRAPHS = "repeated calls launch their kernels one by one"
_encode_descriptor = required("triton.backends.nvidia.driver:make_tensordesc_arg", cost=_NO_GRAPHS)


class Unsupported(Exception):
    """This Triton or this driver cannot make a graph, so the kernels must be launched one by one."""


class DriverCall(NamedTuple):
    """All but the grid and the stream."""

    function: int
    threads: int
    shared_bytes: int
    parameters: list[bytes]


def is_hooked() -> bool:
    """Profilers that hook Triton's launches need its own path."""
    return bool(getattr(triton.knobs.runtime.launch_enter_hook, "calls", None))


def run_compiled(kernel: Any, programs: int, stream: int, arguments: Sequence[Any]) -> None:
    """Constants are among the arguments. A tensor may be given as its address."""
    try:
        run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    except AttributeError as error:
        warn_once(f"triton.compiler:CompiledKernel.{error.name}", "each launch costs the host more time")
        kernel[programs, 1, 1](*arguments, stream=stream)
    else:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)


def driver_call(kernel: Any, arguments: Sequence[Any]) -> DriverCall:
    """What Triton's launcher would hand the driver. Tensors are given as their addresses."""
    try:
        metadata = kernel.metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas > 1:
            raise Unsupported(f"{kernel.name} needs scratch memory or clusters")
        parameters = _pack(kernel, arguments)
        return DriverCall(kernel.function, 32 * metadata.num_warps, metadata.shared, parameters)
    except MissingName as error:
        warn_once(error.path, error.cost)
        raise Unsupported(str(error)) from error
    except AttributeError as error:
        warn_once(f"triton.compiler:{type(error.obj).__name__}.{error.name}", _NO_GRAPHS)
        raise Unsupported(str(error)) from error


def _pack(kernel: Any, arguments: Sequence[Any]) -> list[bytes]:
    descriptors = iter(kernel.metadata.tensordesc_meta or ())
    parameters = []
    for kind, value in zip(kernel.src.signature.values(), arguments, strict=True):
        if not isinstance(kind, str):
            raise Unsupported(f"{kernel.name} takes a tuple")
        if kind.startswith("*"):
            parameters.append(struct.pack("Q", value))
        elif kind.startswith("tensordesc"):
            parameters.append(_tensor_map(value, next(descriptors)))
            parameters += [struct.pack("i", size) for size in value.shape]
            parameters += [struct.pack("q", stride) for stride in value.strides]
        elif kind == "fp32":
            # Unlike struct, this turns a value that is too large into infinity.
            parameters.append(bytes(ctypes.c_float(value)))
        elif kind in _INTEGERS:
            parameters.append(struct.pack(_INTEGERS[kind], value))
        elif kind != "constexpr":
            raise Unsupported(f"{kernel.name} takes {kind}")
    return parameters + _NO_SCRATCH


def _tensor_map(descriptor: Any, metadata: Any) -> bytes:
    """Triton encodes it, into an object that is only a padded header and the map."""
    encode = _encode_descriptor()
    # From Triton 3.8 there is a third parameter, which it does not use.
    holder = encode(descriptor, metadata, *[None] * (len(inspect.signature(encode).parameters) - 2))[0]
    if type(holder).__basicsize__ != 2 * _TENSOR_MAP_BYTES:
        raise Unsupported(f"Triton encoded a TMA descriptor as {type(holder).__name__}")
    return ctypes.string_at(id(holder) + _TENSOR_MAP_BYTES, _TENSOR_MAP_BYTES)
