"""From a block's values to its bytes, for any kernel that casts to a microscaled format."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core import elements, formats
from narrowgauge.quant.micro import cast
from narrowgauge.quant.powers import choose_power

_RANGE = tl.constexpr(formats.NVFP4_RANGE)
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
        if CONFIG.rule == "mslk":
            scale = tl.where(given == _NO_AMAX, _FLOAT32_MAX, tl.div_rn(_RANGE, amax))
        else:
            scale = tl.where(given == _NO_AMAX, 1.0, tl.div_rn(amax, _RANGE))
    else:
        scale = given
    ENCODES: tl.constexpr = (
        CONFIG.rule == "mslk" if CONFIG.given_as == "amax" else CONFIG.given_as == "encode_scale"
    )
    inverse = _finite(tl.div_rn(1.0, scale))
    return TensorScales(scale, inverse) if ENCODES else TensorScales(inverse, scale)


@triton.jit
def cast_blocks(
    blocks: tl.tensor, amax: tl.tensor, scales: TensorScales, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From float32 (lines, blocks, elements): the bytes of each line, and the byte of each block's scale."""
    if CONFIG.length == 32:
        code, factor = choose_power(amax, tl.constexpr(CONFIG.element), tl.constexpr(CONFIG.rule))
    else:
        code, factor = _choose_nvfp4(amax, scales.encode, scales.decode, CONFIG)
    values = tl.reshape(blocks * factor[:, :, None], (blocks.shape[0], blocks.shape[1] * blocks.shape[2]))
    return elements.encode(values, tl.constexpr(CONFIG.element), CONFIG.native), code.to(tl.uint8)


@triton.jit
def _choose_nvfp4(
    amax: tl.tensor, encode: tl.tensor, decode: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CONFIG.given_as == "amax":
        amax = elements.inf_to_nan(amax)
    unit = tl.div_rn(amax, 6.0)
    wanted = unit * encode if CONFIG.rule == "mslk" else tl.div_rn(unit, decode)
    LEAST: tl.constexpr = 2.0**-9 if CONFIG.rule == "mslk" else 2.0**-6
    code = elements.encode(tl.where(wanted < LEAST, LEAST, wanted), "e4m3", CONFIG.native)
    return code, _finite(tl.div_rn(encode, elements.decode(code, "e4m3", CONFIG.native)))
