"""Rounding to elements and to powers of two, in plain PyTorch, for the references."""

import math

import torch

from narrowgauge.core.formats import Element

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode(x: torch.Tensor, element: Element) -> torch.Tensor:
    """Bytes of the nearest elements, ties to even, saturating. NaN gets the highest positive code."""
    if element.per_byte == 1:
        codes = x.clamp(-element.largest, element.largest).to(element.dtype).view(torch.uint8)
        return codes.masked_fill(x.isnan(), 0x7F)
    magnitude, codes = x.abs(), x.signbit().byte() << 3
    for code in range(1, 8):
        midpoint = (_E2M1_VALUES[code - 1] + _E2M1_VALUES[code]) / 2
        codes += magnitude > midpoint if code % 2 else magnitude >= midpoint
    codes = codes.masked_fill(x.isnan(), 7)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def nearest_e2m1(magnitude: torch.Tensor) -> torch.Tensor:
    """The value, for a magnitude of at most 6."""
    step = _e2m1_step(magnitude)
    return (magnitude / step).round() * step


def round_stochastically(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """To one of the two e2m1 values around x, with a mean of x."""
    magnitude = x.abs().clamp(max=6)
    step = _e2m1_step(magnitude)
    below = (magnitude / step).floor() * step
    return (below + step * (noise * step < magnitude - below)).copysign(x)


def uniform(seed: torch.Tensor, line: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """In [0, 1), by a hash of an element's line in the whole stack and its place along that line."""
    key = _mix(_mix(_mix(seed >> 32) ^ seed) ^ line)
    return (_mix(key ^ _mix(~position)) >> 8).float() * 2.0**-24


def _mix(x: torch.Tensor) -> torch.Tensor:
    """A permutation of the low 32 bits, in which each bit affects all."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x31848BAB & 0xFFFFFFFF
    return x ^ x >> 16


def _e2m1_step(magnitude: torch.Tensor) -> torch.Tensor:
    return 0.5 + 0.5 * (magnitude >= 2) + (magnitude >= 4)


def choose_power(amax: torch.Tensor, element: Element, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The e8m0 code, as int32, and the reciprocal of its value. Both are NaN unless `amax` is finite."""
    if rule == "floor":
        code = ((amax.view(torch.int32) >> 23) - math.floor(math.log2(element.largest))).clamp(min=0)
    else:
        bits = (amax * (1 / element.largest)).view(torch.int32)
        code = (bits >> 23) + ((bits & 0x7FFFFF) > torch.where(bits >> 23 == 0, 0x400000, 0))
    broken = ~amax.isfinite()
    factor = ((254 - code) << 23).view(torch.float32)
    return code.masked_fill(broken, 255), factor.masked_fill(broken, torch.nan)
