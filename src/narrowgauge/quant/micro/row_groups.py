"""Groups, for programs that take 128 consecutive rows whatever groups those are in.

A rowwise cast alone needs no strips, whose tiles are half empty when groups are short. A cursor steps
through the groups that a tile overlaps. Each group's swizzled scales start a new row of atoms.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core.group_kernels import BLOCK, clamped_bounds
from narrowgauge.quant.micro.strips import Grid, ceil_div_by


class Cursor(NamedTuple):
    group: tl.tensor
    start: tl.tensor
    atom_row: tl.tensor


@triton.jit
def seek(grid: Grid, row: tl.tensor, lane: tl.tensor) -> tuple[Cursor, Cursor]:
    """The group that holds `row`, and the tail."""
    zero = row * 0
    group, start, atom_row, rows_seen, atom_rows_seen = zero, zero, zero, zero, zero
    for chunk in range(0, grid.groups, lane.shape[0]):
        index = chunk + lane
        starts, ends = clamped_bounds(grid.offs, 1, index, grid.groups, rows_seen, grid.height)
        sizes = tl.where(index < grid.groups, ends - starts, 0)
        before = (ends <= row) & (index < grid.groups)
        group += tl.sum(before.to(tl.int32), 0)
        start += tl.sum(tl.where(before, sizes, 0), 0)
        atom_row += tl.sum(tl.where(before, ceil_div_by(sizes, BLOCK), 0), 0)
        rows_seen += tl.sum(sizes, 0)
        atom_rows_seen += tl.sum(ceil_div_by(sizes, BLOCK), 0)
    return Cursor(group, start, atom_row), Cursor(grid.groups, rows_seen, atom_rows_seen)


@triton.jit
def starts_before(grid: Grid, cursor: Cursor, row: tl.tensor) -> tl.tensor:
    return (cursor.group < grid.groups) & (cursor.start < row)


@triton.jit
def next_group(grid: Grid, cursor: Cursor) -> Cursor:
    end = tl.minimum(tl.maximum(tl.load(grid.offs + cursor.group), cursor.start), grid.height)
    return Cursor(cursor.group + 1, end, cursor.atom_row + ceil_div_by(end - cursor.start, BLOCK))


@triton.jit
def place_rows(grid: Grid, cursor: Cursor, row: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For rows below `end` and not in the tail: their group, and their line among the swizzled scales."""
    group, line = row * 0, row
    while starts_before(grid, cursor, end):
        group = tl.where(row >= cursor.start, cursor.group, group)
        line = tl.where(row >= cursor.start, row + (cursor.atom_row * BLOCK - cursor.start), line)
        cursor = next_group(grid, cursor)
    return group, line


@triton.jit
def zero_padding(
    scales: tl.tensor,
    grid: Grid,
    cursor: Cursor,
    tail: Cursor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    word: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    """Zero the rest of the last atom row of each group that ends in this tile, and some unused atom rows.

    `word` counts through the four-byte words of one tile's scales.
    """
    words = scales.to(tl.pointer_type(tl.int32))
    atom_row_words = tl.cast(ceil_div_by(grid.width, 4 * LENGTH), tl.int64) * BLOCK
    within = column_tile.to(tl.int64) * word.shape[0] + word
    line = word % BLOCK // 4 + word % 4 * 32
    end = (row_tile + 1) * BLOCK
    while starts_before(grid, cursor, end):
        after = next_group(grid, cursor)
        filled = (after.start - cursor.start - 1) & (BLOCK - 1)
        padding = (line > filled) & (within < atom_row_words) & (after.start <= end)
        tl.store(words + (after.atom_row - 1) * atom_row_words + within, 0, padding)
        cursor = after
    all_words = (grid.height + BLOCK * grid.groups) * (atom_row_words // BLOCK)
    for atom_row in range(tail.atom_row + row_tile, grid.strips + grid.groups, grid.strips):
        index = atom_row * atom_row_words + within
        tl.store(words + index, 0, (within < atom_row_words) & (index < all_words))
