"""From a block's values to its bytes, for any kernel that casts to a microscaled format."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core import elements, formats
from narrowgauge.quant.micro import cast
from narrowgauge.quant.powers import choose_power

_RANGE = tl.constexpr(formats.NVFP4_RANGE)
_FOUR_OVER_SIX_RANGE = tl.constexpr(formats.FOUR_OVER_SIX_RANGE)
_ZERO_AMAX = tl.constexpr(formats.NVFP4_ZERO_AMAX)
_LEAST_AMAX = tl.constexpr(formats.NVFP4_LEAST_AMAX)
_NO_AMAX = tl.constexpr(cast.NO_AMAX)
_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@dataclass(frozen=True)
class CastConfig:
    """A cast's compile-time parameters."""

    element: str
    length: int
    rule: str
    given_as: str
    native: bool
    swizzled: bool
    via: tl.dtype
    per_row: bool


class TensorScales(NamedTuple):
    """NVFP4's, in both conventions."""

    encode: tl.tensor
    decode: tl.tensor


@triton.jit
def _finite(factor: tl.tensor) -> tl.tensor:
    """An infinite factor would turn zeros into NaN."""
    return tl.minimum(factor, _FLOAT32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tensor_scales(given: tl.tensor, CONFIG: tl.constexpr) -> TensorScales:
    """Plain `/` is approximate, hence `div_rn`."""
    if CONFIG.given_as == "amax":
        amax = tl.where(given == 0, _ZERO_AMAX, tl.maximum(given.to(tl.float32, bitcast=True), _LEAST_AMAX))
        if CONFIG.rule != "torchao":
            RANGE: tl.constexpr = _RANGE if CONFIG.rule == "mslk" else _FOUR_OVER_SIX_RANGE
            scale = tl.where(given == _NO_AMAX, _FLOAT32_MAX, tl.div_rn(RANGE, amax))
        else:
            scale = tl.where(given == _NO_AMAX, 1.0, tl.div_rn(amax, _RANGE))
    else:
        scale = given
    ENCODES: tl.constexpr = (
        CONFIG.rule != "torchao" if CONFIG.given_as == "amax" else CONFIG.given_as == "encode_scale"
    )
    inverse = _finite(tl.div_rn(1.0, scale))
    return TensorScales(scale, inverse) if ENCODES else TensorScales(inverse, scale)


@triton.jit
def cast_blocks(
    blocks: tl.tensor, amax: tl.tensor, scales: TensorScales, noise: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From float32 (lines, blocks, elements): the bytes of each line, and the byte of each block's scale."""
    if CONFIG.length == 32:
        code, factor = choose_power(amax, tl.constexpr(CONFIG.element), tl.constexpr(CONFIG.rule))
    else:
        code, factor = choose_nvfp4(amax, 6.0, scales, noise is not None, CONFIG)
        if CONFIG.rule == "four_over_six":
            other_code, other_factor = choose_nvfp4(amax, 4.0, scales, False, CONFIG)
            is_better = _error(blocks, other_code, other_factor, False, CONFIG) < _error(
                blocks, code, factor, True, CONFIG
            )
            code, factor = tl.where(is_better, other_code, code), tl.where(is_better, other_factor, factor)
    values = blocks * factor[:, :, None]
    if noise is not None:
        values = _round_stochastically(values, noise)
    values = tl.reshape(values, (blocks.shape[0], blocks.shape[1] * blocks.shape[2]))
    return elements.encode(values, tl.constexpr(CONFIG.element), CONFIG.native), code.to(tl.uint8)


@triton.jit
def choose_nvfp4(
    amax: tl.tensor, LARGEST: tl.constexpr, scales: TensorScales, UPWARDS: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale that takes amax to `LARGEST`. Rounded upwards, it lets no element saturate."""
    if CONFIG.given_as == "amax":
        amax = elements.inf_to_nan(amax)
    unit = amax * 0.25 if LARGEST == 4 else tl.div_rn(amax, LARGEST)
    wanted = tl.div_rn(unit, scales.decode) if CONFIG.rule == "torchao" else unit * scales.encode
    LEAST: tl.constexpr = 2.0**-6 if CONFIG.rule == "torchao" else 2.0**-9
    code = elements.encode(tl.where(wanted < LEAST, LEAST, wanted), "e4m3", CONFIG.native)
    if UPWARDS:
        code += ((elements.decode(code, "e4m3", CONFIG.native) < wanted) & (code < 0x7E)).to(tl.uint8)
    return code, _finite(tl.div_rn(scales.encode, elements.decode(code, "e4m3", CONFIG.native)))


@triton.jit
def _error(
    blocks: tl.tensor, code: tl.tensor, factor: tl.tensor, SATURATES: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Each block's squared error, in float16, of which one instruction takes two.

    The squares are summed as integers, in steps of 2^-9, and so to the same total in any order. The scale
    for 4 lets an element pass 7 only if both scales are the largest, when the choice is moot.
    """
    magnitude = (tl.abs(blocks) * factor[:, :, None]).to(tl.float16)
    inside = tl.minimum(magnitude, tl.cast(6.0, tl.float16)) if SATURATES else magnitude
    binade = (
        tl.maximum(inside.to(tl.int16, bitcast=True) & 0x7C00, 0x3C00)
        .to(tl.int16)
        .to(tl.float16, bitcast=True)
    )
    large = binade * 512.0
    error = magnitude - (inside + large - large)
    # The sum's last place is that step. Sixteen times the bits of 2 wrap round to zero.
    squares = tl.fma(error, error, tl.cast(2.0, tl.float16)).to(tl.uint16, bitcast=True)
    scale = elements.decode(code, "e4m3", CONFIG.native)
    return tl.sum(squares, 2, dtype=tl.uint16).to(tl.float32) * (scale * scale)


@triton.jit
def _round_stochastically(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """To one of the two e2m1 values around x, with a mean of x."""
    magnitude = tl.minimum(tl.abs(x), 6.0)
    step = elements.e2m1_binade(magnitude) * 0.5
    below = elements.nearest_e2m1(magnitude)
    below = tl.where(below > magnitude, below - step, below)
    rounded = tl.where(noise * step < magnitude - below, below + step, below)
    return tl.where(x == x, elements.with_sign_of(rounded, x), x)


@triton.jit
def uniform(seed: tl.tensor, line: tl.tensor, position: tl.tensor) -> tl.tensor:
    """`rounding.uniform`, from a pointer to the seed."""
    both = tl.load(seed + line * 0)
    key = _mix(_mix(_mix((both >> 32).to(tl.uint32)) ^ both.to(tl.uint32)) ^ line.to(tl.uint32))
    return (_mix(key ^ _mix((~position).to(tl.uint32))) >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x31848BAB
    return x ^ x >> 16
