"""Conversions to and from e4m3 inside kernels.

Where the hardware cannot be used, kernels get the same bytes as uint8 and convert them in software.
"""

import torch
import triton
import triton.language as tl

from narrowgauge.core.backend import capability


def for_reading(data: torch.Tensor) -> torch.Tensor:
    """FP8 tensor cores begin with sm_89; before that, Triton refuses the type."""
    return data.view(torch.uint8) if 0 < capability(data.device) < 89 else data


def for_writing(data: torch.Tensor) -> torch.Tensor:
    """On sm_89 Triton converts by way of float16, which rounds twice."""
    return data.view(torch.uint8) if 0 < capability(data.device) < 90 else data


@triton.jit
def encode(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest e4m3, ties to even, saturating; NaN becomes 0x7F."""
    if STORED.is_fp8():
        codes = x.to(STORED)
    else:
        bits = x.to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
        normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
        # The last place of 2^14 is 2^-9, the spacing of e4m3's subnormals, so this sum does the rounding.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        signed = tl.where(magnitude < 0x3C800000, subnormal, normal) | ((bits >> 24) & 0x80)
        codes = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, signed).to(tl.uint8)
    return codes


@triton.jit
def dot_operand(x: tl.tensor) -> tl.tensor:
    """What the tensor cores take: bytes are decoded, exactly, to float16, and anything else is left alone."""
    if x.dtype.is_uint8():
        codes = x.to(tl.uint16)
        shifted = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        operand = tl.where((codes & 0x7F) == 0x7F, float("nan"), shifted * 256.0).to(tl.float16)
    else:
        operand = x
    return operand
