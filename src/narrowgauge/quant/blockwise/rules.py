"""The scale rules, for any kernel that casts to FP8."""

import triton
import triton.language as tl

from narrowgauge.core.elements import decode_e8m0
from narrowgauge.core.formats import E4M3_MAX
from narrowgauge.quant.powers import choose_power

_LARGEST = tl.constexpr(E4M3_MAX)


@triton.jit
def choose_scale(amax: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The decode scale, and the factor for `apply_factor`. Plain `/` is approximate, hence `div_rn`."""
    if RULE == "torchao":
        factor = tl.div_rn(_LARGEST, tl.where(amax < 1e-12, 1e-12, amax))
        scale = tl.div_rn(1.0, factor)
    elif RULE == "mxfp8":
        code, factor = choose_power(tl.where(amax == amax, amax, 0.0), "e4m3", "rceil")
        scale = decode_e8m0(code)
    elif RULE == "divide":
        scale = tl.div_rn(amax, _LARGEST)
        factor = tl.where(scale == 0, 1.0, scale)
    else:
        scale = tl.div_rn(tl.where(amax < 1e-4, 1e-4, amax), _LARGEST)
        if RULE == "ue8m0":
            bits = scale.to(tl.int32, bitcast=True)
            exponent = ((bits >> 23) & 0xFF) + ((bits & 0x7FFFFF) != 0).to(tl.int32)
            scale = (tl.minimum(exponent, 254) << 23).to(tl.float32, bitcast=True)
        factor = tl.div_rn(1.0, scale)
    return scale, factor


@triton.jit
def apply_factor(x: tl.tensor, factor: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, factor) if RULE == "divide" else x * factor
