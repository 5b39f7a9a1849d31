"""The number formats: how many elements share a scale, and the rules that may choose it."""

from typing import NamedTuple

import torch

BLOCK = 128
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
E4M3_MAX = 448.0


class Element(NamedTuple):
    name: str
    dtype: torch.dtype
    largest: float
    per_byte: int = 1


ELEMENTS = {
    "e4m3": Element("e4m3", E4M3, E4M3_MAX),
    "e5m2": Element("e5m2", E5M2, 57344.0),
    "e2m1": Element("e2m1", torch.float4_e2m1fn_x2, 6.0, per_byte=2),
}


class Format(NamedTuple):
    """One scale covers `length` elements along the cast dimension, by `height` across it."""

    height: int
    length: int
    element: Element
    scale: torch.dtype
    rules: tuple[str, ...]  # the default comes first

    @property
    def is_micro(self) -> bool:
        """Microscaled formats have short blocks and one-byte scales; the others are called blockwise."""
        return self.scale != torch.float32

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale == E4M3

    def expand_scale(self, scale: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Unswizzled scales, repeated for each element of a tensor of `shape` that was cast rowwise."""
        if self.height > 1:
            scale = scale.repeat_interleave(self.height, -2)[..., : shape[-2], :]
        return scale.repeat_interleave(self.length, -1)[..., : shape[-1]]


FP8_RULES = ("torchao", "deepgemm", "ue8m0", "divide")
MX_RULES = ("rceil", "floor")
FORMATS = {
    "fp8_1x128": Format(1, BLOCK, ELEMENTS["e4m3"], torch.float32, FP8_RULES),
    "fp8_128x128": Format(BLOCK, BLOCK, ELEMENTS["e4m3"], torch.float32, FP8_RULES),
    "mxfp8": Format(1, 32, ELEMENTS["e4m3"], E8M0, MX_RULES),
    "mxfp8_e5m2": Format(1, 32, ELEMENTS["e5m2"], E8M0, MX_RULES),
    "mxfp4": Format(1, 32, ELEMENTS["e2m1"], E8M0, MX_RULES),
    "nvfp4": Format(1, 16, ELEMENTS["e2m1"], E4M3, ("mslk", "torchao", "four_over_six")),
}

# NVFP4's tensor-wide scale maps the largest magnitude to the largest element times the largest block scale.
NVFP4_RANGE = 6.0 * E4M3_MAX
# Less, so that a block whose largest magnitude goes to 4 still finds a scale.
FOUR_OVER_SIX_RANGE = 6.0 * 256
# What that magnitude counts as when it is zero, and the least that keeps every multiplier finite.
NVFP4_ZERO_AMAX, NVFP4_LEAST_AMAX = 1e-8, 2.0**-107


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def round_up(size: int, block: int) -> int:
    return ceil_div(size, block) * block


def next_power_of_two(least: int) -> int:
    """Triton's own, like its `cdiv`, takes microseconds a call on the host."""
    return 1 << (max(least, 1) - 1).bit_length()
