"""The narrow formats that cross the link, and their casts for the torch.distributed transport."""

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
    lines = torch.nn.functional.pad(x, (0, blocks * length - x.shape[1])).reshape(len(x) * blocks, length)
    if wire == "int8":
        amax = lines.float().abs().amax(1, keepdim=True).clamp(min=LEAST_AMAX)
        factor = torch.full_like(amax, 127) / amax
        codes, scales = (lines * factor).nan_to_num(0).round().to(torch.int8), factor.reciprocal()
    else:
        cast = quantize(lines, "fp8_1x128") if wire == "fp8" else quantize(lines, "mxfp8", rule="floor")
        codes, scales = cast.data, cast.scale
    scale_bytes = scales.flatten().view(torch.uint8).view(len(lines), WIRES[wire].scale.itemsize)
    return torch.cat([codes.view(torch.uint8), scale_bytes], 1).unflatten(0, (len(x), blocks))


def decode(packed: Tensor, wire: str, elements: int) -> Tensor:
    """The inverse of `encode`, in float32."""
    length, element, scale = WIRES[wire]
    scales = packed[..., length:].clone().flatten().view(scale).view(*packed.shape[:2], 1)
    return (packed[..., :length].view(element).float() * scales.float()).flatten(1)[:, :elements]
