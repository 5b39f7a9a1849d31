"""The hardware and versions that a report should name, and how this process was started."""

import importlib.metadata
import os
import platform

import torch

_DISTRIBUTIONS = ("narrowgauge", "torch", "triton", "transformers", "peft", "torchtitan")
_PEERS = ("deep-gemm", "sgl-deep-gemm", "torchao")


def versions() -> dict[str, str]:
    """Python, CUDA, and whichever of our dependencies and peers are installed."""
    found = {"python": platform.python_version()}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for name in (*_DISTRIBUTIONS, *_PEERS):
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def has_torchrun_peers() -> bool:
    """Whether torchrun started this process as one of several."""
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
