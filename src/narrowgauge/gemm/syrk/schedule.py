"""SYRK's tile scheduler: which blocks of the triangle each tile computes.

The portable kernel takes one block for each tile. Hopper's takes two from one block row, and computes block
(0, 2) in place of its transpose so that none is left over. For 4x4 blocks, the tiles' numbers are:

    locate_triangle    locate_pair
    0 . . .            0 . 0 .
    1 2 . .            1 1 . .
    3 4 5 .            . 2 2 .
    6 7 8 9            3 3 4 4
"""

import triton
import triton.language as tl


@triton.jit
def _level(index: tl.tensor, SQUARE: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """The largest n with (SQUARE * n + 1) * n / HALVES <= index. The root may be off by one."""
    level = tl.sqrt(index.to(tl.float32) * (HALVES / SQUARE)).to(tl.int32) + 1
    for _ in tl.static_range(2):
        level -= ((SQUARE * level + 1).to(tl.int64) * level > index.to(tl.int64) * HALVES).to(tl.int32)
    return level


@triton.jit
def locate_triangle(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a block in the lower triangle."""
    row = _level(tile, 1, 2)
    return row, (tile - row.to(tl.int64) * (row + 1) // 2).to(tl.int32)


@triton.jit
def locate_pair(tile: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row of blocks, and two columns in it. The second may lie outside the matrix.

    Every other row of a triangle has an odd number of blocks. So in each band of four rows, the first
    computes the mirror image of one of the third's. At 4096, that is two full waves on 132 SMs, not three.
    """
    band = _level(tile, 4, 1)
    top = 4 * band
    within, height = tile - (4 * band + 1) * band, tl.minimum(blocks - top, 4)
    pair = within // height
    row = tl.where(2 * pair > top, 3, within - pair * height)
    at_corner = 2 * pair == top
    first = 2 * pair + (at_corner & (row == 2)).to(tl.int32)
    second = 2 * pair + 1 + (at_corner & (row % 2 == 0)).to(tl.int32)
    return top + row, first, second


@triton.jit
def needs_mirror(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Whether a block from `locate_pair` is also stored transposed, when only the lower blocks are kept.

    Those are the diagonal's and, counting from each band's corner, two more: (0, 2), which is computed above
    the diagonal, and (2, 1). With (1, 2) written, any tile's two blocks can be read in one major order.
    """
    return (row <= column) | ((row % 4 == 2) & (column == row - 1))
