"""The one form in which casts hand matrices to GEMMs, and its shapes.

An operand is (rows, K), or a stack of such matrices, and was cast along K. What its tensors hold depends on
its format. Here is a (3, 200) matrix in each:

    format          data                        scale
    "bf16"          (3, 200)                    None
    "fp8_1x128"     (2, 1, 3, 128)              (2, 1, 3)    two K-blocks, the second with 56 zeros
    "fp8_128x128"   (2, 1, 3, 128)              (2, 1, 1)
    "mxfp8"         (3, 224) bytes              (3, 7) bytes, or 128 x 8 of them if swizzled
    "nvfp4"         (3, 104) bytes              (3, 13) bytes, or 128 x 16, and a `decode_scale`
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, E4M3, FORMATS, ceil_div, round_up

BF16 = "bf16"


class Operand(NamedTuple):
    """Blockwise data is (K-blocks, matrices, rows, 128): a K-block is one step of a GEMM's main loop."""

    data: Tensor
    scale: Tensor
    decode_scale: Tensor | None  # NVFP4's second scale: float32, for each matrix or group
    format: str
    # Laid out for the GEMMs. Blockwise: dense in the order above, so that each tile is one run of memory, and
    # not in the order (matrices, rows, K-blocks). Microscaled: with torch's swizzled scales.
    swizzled: bool
    row_scale: Tensor | None = None  # a power of two for each row, which multiplies that
    transposed: bool = False  # K runs down the rows that were cast, as when fprop's operand serves wgrad too

    @property
    def values(self) -> Tensor:
        """A bfloat16 operand's, with K last."""
        return self.data.mT if self.transposed else self.data

    @property
    def is_blockwise(self) -> bool:
        return self.format != BF16 and not FORMATS[self.format].is_micro

    @property
    def height(self) -> int:
        """The rows that share a scale."""
        return FORMATS[self.format].height

    @property
    def length(self) -> int:
        """A microscaled operand's K, padded to whole blocks."""
        return self.data.shape[-1] * FORMATS[self.format].element.per_byte

    @property
    def line_blocks(self) -> int:
        return self.length // FORMATS[self.format].length

    def split(self, parts: int) -> list["Operand"]:
        """Equal runs of K-blocks. So blockwise operands are joined along K without a copy."""
        pairs = zip(self.data.tensor_split(parts), self.scale.tensor_split(parts), strict=True)
        return [self._replace(data=data, scale=scale) for data, scale in pairs]


def as_bf16(x: Tensor, decode_scale: Tensor | None = None, *, transposed: bool = False) -> Operand:
    return Operand(x, None, decode_scale, BF16, False, None, transposed)  # type: ignore[arg-type]


def blockwise(data: Tensor, scale: Tensor, height: int, swizzled: bool = True) -> Operand:
    return Operand(data, scale, None, "fp8_1x128" if height == 1 else "fp8_128x128", swizzled)


def empty_blockwise(like: Tensor, matrices: int, rows: int, length: int, height: int) -> Operand:
    k_blocks = ceil_div(length, BLOCK)
    data = like.new_empty((k_blocks, matrices, rows, BLOCK), dtype=E4M3)
    scale = like.new_empty((k_blocks, matrices, ceil_div(rows, height)), dtype=torch.float32)
    return blockwise(data, scale, height)


def as_blockwise(data: Tensor, scale: Tensor, height: int) -> Operand:
    """From (matrices, rows, K) elements: a view if they are dense, aligned blocks, and else a copy."""
    matrices, rows, length = data.shape
    k_blocks = ceil_div(length, BLOCK)
    if length % BLOCK or not data.is_contiguous() or data.data_ptr() % 16:
        padded = data.new_zeros((matrices, rows, k_blocks * BLOCK))
        padded[..., :length] = data
        data = padded
    data = data.view(matrices, rows, k_blocks, BLOCK)
    return blockwise(data.permute(2, 0, 1, 3), scale.permute(2, 0, 1), height, swizzled=False)


def empty_micro(
    like: Tensor, shape: Sequence[int], format: str, dim: int, groups: int | None, swizzled: bool
) -> Operand:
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
    return Operand(data, scale, decode_scale, format, swizzled)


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
