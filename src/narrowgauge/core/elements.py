"""The one routine for each element type that kernels round to and decode with.

`NATIVE` says that the hardware converts FP8. Where it cannot, kernels do so in software, with the same bytes.
"""

import torch
import triton
import triton.language as tl

from narrowgauge.core.backend import capability

_IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_TO_E4M3, _TO_E5M2 = (
    tl.constexpr(
        f"{{ .reg .b16 low, high; cvt.rn.satfinite.{name}x2.f32 low, $2, $1; "
        f"cvt.rn.satfinite.{name}x2.f32 high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    )
    for name in ("e4m3", "e5m2")
)


def reads_fp8(device: torch.device) -> bool:
    """FP8 tensor cores begin with sm_89; before that, Triton refuses e4m3."""
    return not 0 < capability(device) < 89


def writes_fp8(device: torch.device) -> bool:
    """On sm_89 Triton converts by way of float16, which rounds twice."""
    return not 0 < capability(device) < 90


def for_reading(data: torch.Tensor) -> torch.Tensor:
    return data if reads_fp8(data.device) else data.view(torch.uint8)


def for_writing(data: torch.Tensor) -> torch.Tensor:
    return data if writes_fp8(data.device) else data.view(torch.uint8)


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest element, ties to even, saturating. NaN gets the highest positive code.

    The result is bytes. For e2m1, x is 2-D and neighbours in a row share a byte.
    """
    if ELEMENT == "e2m1":
        even, odd = tl.split(tl.reshape(_round_e2m1(x), (x.shape[0], x.shape[1] // 2, 2)))
        codes = (even + odd * 16).to(tl.uint8)
    elif NATIVE:
        codes = _convert_fp8(x, ELEMENT)
    elif ELEMENT == "e4m3":
        codes = _round_fp8(x, 3, 7, 0x43E00000)
    else:
        codes = _round_fp8(x, 2, 15, 0x47600000)
    return codes


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Bytes to float32, exactly. For e2m1 the result has twice the columns."""
    if ELEMENT == "e2m1":
        pairs = codes.to(tl.int32)
        # The signed shift leaves the sign on top, and the other three bits at the foot of the exponent.
        bits = (tl.join(pairs << 28, pairs << 24) >> 6) & -0x7E400000
        values = tl.reshape(
            bits.to(tl.float32, bitcast=True) * 2.0**126, (codes.shape[0], 2 * codes.shape[1])
        )
    elif ELEMENT == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        values = dot_operand(codes).to(tl.float32)
    return values


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """A bare shift would turn 2^-127 into zero, and NaN into inf."""
    bits = tl.where(codes == 255, 0x7FFFFFFF, tl.maximum(codes.to(tl.int32) << 23, 0x400000))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def dot_operand(x: tl.tensor) -> tl.tensor:
    """What the tensor cores take: e4m3 bytes are decoded to float16, and anything else is left alone."""
    if x.dtype.is_uint8():
        codes = x.to(tl.uint16)
        shifted = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        operand = tl.where((codes & 0x7F) == 0x7F, float("nan"), shifted * 256.0).to(tl.float16)
    else:
        operand = x
    return operand


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Magnitudes order as these integers do, with NaN on top; a floating-point maximum would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def finite_magnitude_bits(x: tl.tensor) -> tl.tensor:
    bits = magnitude_bits(x)
    return tl.where(bits < 0x7F800000, bits, 0)


@triton.jit
def inf_to_nan(x: tl.tensor) -> tl.tensor:
    """Rounding saturates, so an inf that no scale records would pass for a number."""
    return tl.fma(x, 0.0, x)


@triton.jit
def with_sign_of(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    sign = x.to(tl.int32, bitcast=True) & -0x80000000
    return (magnitude.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def e2m1_binade(magnitude: tl.tensor) -> tl.tensor:
    """1, 2 or 4: twice the distance between the elements around a magnitude under 8."""
    return tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000).to(
        tl.float32, bitcast=True
    )


@triton.jit
def nearest_e2m1(magnitude: tl.tensor) -> tl.tensor:
    """The value, for a magnitude of at most 6. The sum's last place is that distance, so it rounds."""
    large = e2m1_binade(magnitude) * 2.0**22
    return magnitude + large - large


@triton.jit
def _convert_fp8(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Four at a time, so that nothing else can read a pair.

    Triton's `.to` converts pairs. If a pair is both packed into a word and used by itself, ptxas 12.8 merges
    its conversion into the word's, and may leave the other use ahead of that, reading a stale register.
    """
    if _IS_INTERPRETED:
        codes = x.to(tl.float8e4nv if ELEMENT == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        ASM: tl.constexpr = _TO_E4M3 if ELEMENT == "e4m3" else _TO_E5M2
        codes = tl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4)
    return codes


@triton.jit
def _round_fp8(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(magnitude_bits(x), LARGEST)
    rounded = (magnitude + ((1 << (DROPPED - 1)) - 1) + ((magnitude >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA)
    # The last place of this power of two is the spacing of the subnormals, so the sum does the rounding.
    total = magnitude.to(tl.float32, bitcast=True) + 2.0 ** (24 - BIAS - MANTISSA)
    subnormal = total.to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    signed = tl.where(magnitude < (128 - BIAS) << 23, subnormal, normal) | sign
    return tl.where(magnitude_bits(x) > 0x7F800000, 0x7F, signed).to(tl.uint8)


@triton.jit
def _round_e2m1(x: tl.tensor) -> tl.tensor:
    """The code, in the low byte. It is the least of three lines and 7; adding 2^23 rounds each line."""
    magnitude = tl.abs(x)
    halves = tl.fma(magnitude, 2.0, 2.0**23).to(tl.int32, bitcast=True)
    ones = (magnitude + (2.0**23 + 2)).to(tl.int32, bitcast=True)
    twos = tl.fma(magnitude, 0.5, 2.0**23 + 4).to(tl.int32, bitcast=True)
    code = tl.minimum(tl.minimum(tl.minimum(halves, ones), twos), 0x4B000007)
    return code | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
