"""Microscaled tensors as bytes: the form in which casts hand them to GEMMs, and its shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from narrowgauge.core.formats import BLOCK, FORMATS, ceil_div, round_up


class MicroCast(NamedTuple):
    """A matrix or a stack, with the cast dimension last and zero-padded to whole blocks. All is dense."""

    data: torch.Tensor  # uint8 (..., lines, bytes)
    scale: torch.Tensor  # uint8
    decode_scale: torch.Tensor | None  # float32, one for each matrix or group
    format: str
    swizzled: bool

    @property
    def length(self) -> int:
        """The elements in a line."""
        return self.data.shape[-1] * FORMATS[self.format].element.per_byte

    @property
    def line_blocks(self) -> int:
        return self.length // FORMATS[self.format].length


def empty_cast(
    like: torch.Tensor, shape: Sequence[int], format: str, dim: int, groups: int | None, swizzled: bool
) -> MicroCast:
    """Buffers for the cast of a tensor of `shape` along `dim`, whose rows may form `groups`."""
    spec = FORMATS[format]
    *lines, length = shape if dim == -1 else (*shape[:-2], shape[-1], shape[-2])
    if groups is not None and dim == -2:
        # Room for the padding that any offsets can need.
        length = round_up(length + (spec.length - 1) * groups, BLOCK)
    blocks = ceil_div(length, spec.length)
    data = like.new_empty((*lines, blocks * spec.length // spec.element.per_byte), dtype=torch.uint8)
    scale = like.new_empty(scale_shape((*lines, blocks), dim, groups, swizzled), dtype=torch.uint8)
    decode_scale = None
    if spec.has_tensor_scale:
        decode_scale = like.new_empty(decode_scale_shape(shape, groups), dtype=torch.float32)
    return MicroCast(data, scale, decode_scale, format, swizzled)


def scale_shape(plain: Sequence[int], dim: int, groups: int | None, swizzled: bool) -> tuple[int, ...]:
    """Swizzled, it is the shape that torch's scaled matmuls take, with room for any offsets."""
    if not swizzled:
        return tuple(plain)
    *stack, lines, blocks = plain if len(plain) > 1 else (1, *plain)
    if groups is None:
        return (*stack, round_up(lines, BLOCK) * round_up(blocks, 4))
    if dim == -1:
        return (lines + BLOCK * groups, round_up(blocks, 4))
    return (round_up(lines, BLOCK), blocks + 4 * groups)


def decode_scale_shape(shape: Sequence[int], groups: int | None) -> tuple[int, ...]:
    return tuple(shape[:-2]) if groups is None else (groups,)
