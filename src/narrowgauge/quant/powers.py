"""The MX rules, which choose a power of two for a scale."""

import triton
import triton.language as tl


@triton.jit
def choose_power(amax: tl.tensor, ELEMENT: tl.constexpr, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The e8m0 code, as int32, and the reciprocal of its value. Both are NaN unless `amax` is finite."""
    LARGEST: tl.constexpr = 448.0 if ELEMENT == "e4m3" else 57344.0 if ELEMENT == "e5m2" else 6.0
    EXPONENT: tl.constexpr = 8 if ELEMENT == "e4m3" else 15 if ELEMENT == "e5m2" else 2
    if RULE == "floor":
        code = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - EXPONENT, 0)
    else:
        bits = (amax * (1 / LARGEST)).to(tl.int32, bitcast=True)
        code = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
    finite = amax < float("inf")
    factor = tl.where(finite, (254 - code) << 23, 0x7FFFFFFF).to(tl.float32, bitcast=True)
    return tl.where(finite, code, 255), factor
