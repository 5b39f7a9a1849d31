"""The narrow formats that cross the link, and their casts for the torch.distributed transport.

A message is cut into blocks of elements that share a scale, and the last is padded with zeros. Here each
scale follows its block's codes. A message of 200 elements becomes:

    "int8", "fp8"   [128 codes][float32] [72 codes, 56 zeros][float32]            264 bytes
    "mxfp8"         [32 codes][e8m0], six times, then [8 codes, 24 zeros][e8m0]   231 bytes

The kernels send the same blocks, but put a tile's scales after all its codes (`kernels/tiles.py`).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.formats import E4M3, E8M0, ceil_div
from narrowgauge.quant import quantize


class Wire(NamedTuple):
    length: int  # elements that share a scale
    element: torch.dtype
    scale: torch.dtype

    @property
    def block_bytes(self) -> int:
        return self.length + self.scale.itemsize


WIRES = {
    "int8": Wire(128, torch.int8, torch.float32),
    "fp8": Wire(128, E4M3, torch.float32),
    "mxfp8": Wire(32, E4M3, E8M0),
}
# As in the "torchao" rule, which "fp8" follows.
LEAST_AMAX = 1e-12


def encode(x: Tensor, wire: str) -> Tensor:
    """(messages, elements) to (messages, blocks, bytes): each block's codes, then its scale."""
    length = WIRES[wire].length
    blocks = ceil_div(x.shape[1], length)
    rows = torch.nn.functional.pad(x, (0, blocks * length - x.shape[1])).reshape(len(x) * blocks, length)
    if wire == "int8":
        amax = rows.float().abs().amax(1, keepdim=True).clamp(min=LEAST_AMAX)
        factor = torch.full_like(amax, 127) / amax
        codes, scales = (rows * factor).nan_to_num(0).round().to(torch.int8), factor.reciprocal()
    else:
        cast = quantize(rows, "fp8_1x128") if wire == "fp8" else quantize(rows, "mxfp8", rule="floor")
        codes, scales = cast.data, cast.scale
    scale_bytes = scales.flatten().view(torch.uint8).view(len(rows), WIRES[wire].scale.itemsize)
    return torch.cat([codes.view(torch.uint8), scale_bytes], 1).unflatten(0, (len(x), blocks))


def decode(packed: Tensor, wire: str, elements: int) -> Tensor:
    """The inverse of `encode`, in float32."""
    length, element, scale = WIRES[wire]
    scales = packed[..., length:].clone().flatten().view(scale).view(*packed.shape[:2], 1)
    return (packed[..., :length].view(element).float() * scales.float()).flatten(1)[:, :elements]
