"""Reading safetensors files, and the checksums that ours carry."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """One version of the file, even if another process replaces it meanwhile."""
    # safetensors opens a name twice, needs it in UTF-8, and reports every failure as a missing file.
    with path.open("rb") as opened, safe_open(f"/dev/fd/{opened.fileno()}", framework="pt") as file:
        yield file


def checksum(tensor: torch.Tensor) -> int:
    """The CRC-32 of a dense CPU tensor's dtype, shape and bytes."""
    layout = f"{tensor.dtype}{list(tensor.shape)}".encode()
    if not tensor.numel():
        return zlib.crc32(layout)
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(layout))
