"""Which rows a program takes. A strip is up to 128 rows of one matrix or group.

Programs find their strip from the offsets themselves, so that a grouped cast is one kernel. As in the table
of row blocks, the offsets are clamped, and the rows past the last one form a tail. The tail's strips go on
past the last row, to fill the ends of buffers whose size allows for any offsets.

A rowwise cast alone lets its strips run across groups, since those of short groups would be half empty. A
`Cursor` then steps through the groups that a strip overlaps. Each group's swizzled scales start a new row of
atoms.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK, clamped_bounds
from narrowgauge.quant.stacks import stacking

# Sizes that follow the token count, which must not pick the kernel.
UNSPECIALIZED = ["offs", "groups", "height", "strips", "column_blocks"]
# Looking at this many groups at a time needs no barrier.
WARP = tl.constexpr(32)


class Grid(NamedTuple):
    offs: tl.tensor
    groups: tl.tensor  # or matrices, without offs
    height: tl.tensor
    width: tl.tensor
    strips: tl.tensor  # of one matrix


class Strip(NamedTuple):
    number: tl.tensor  # among all strips
    matrix: tl.tensor
    group: tl.tensor  # the matrix, without offs
    index: tl.tensor  # among its group's strips
    first: tl.tensor
    count: tl.tensor  # rows that exist
    valid_rows: tl.tensor  # rows that are read: none in the tail
    size: tl.tensor  # of its group
    # What earlier groups take up once they are padded to blocks, and to atoms of four blocks.
    blocks_before: tl.tensor
    atoms_before: tl.tensor


class Cursor(NamedTuple):
    group: tl.tensor
    start: tl.tensor
    atom_row: tl.tensor


def plan_grid(
    x: torch.Tensor, offs: torch.Tensor | None, covered: int, *, across_groups: bool = False
) -> tuple[int, tuple[object, ...]]:
    """The number of programs and the fields of `Grid`, for strips that cover this many rows.

    With `across_groups` the strips take no notice of the groups, which are left to a `Cursor`.
    """
    matrices, (height, width) = stacking(x)[0], x.shape[-2:]
    groups, strips = matrices, ceil_div(covered, BLOCK.value)
    if offs is not None:
        groups, offs = offs.shape[0], offs.contiguous()
        strips += 0 if across_groups else groups + 1
    programs = matrices * strips * ceil_div(width, BLOCK.value)
    return programs, (offs, groups, height, width, strips)


@triton.constexpr_function
def _log2(power: int) -> int:
    return int(power).bit_length() - 1


@triton.jit
def ceil_div_by(size: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """For a power of two. A shift is much cheaper than a signed division."""
    return (size + (UNIT - 1)) >> _log2(UNIT)


@triton.jit
def with_valid_rows(strip: Strip, valid_rows: tl.tensor) -> Strip:
    number, matrix, group, index, first, count, _, size, blocks_before, atoms_before = strip
    return Strip(number, matrix, group, index, first, count, valid_rows, size, blocks_before, atoms_before)


@triton.jit
def locate(program: tl.tensor, grid: Grid, lane: tl.tensor, LENGTH: tl.constexpr) -> tuple[Strip, tl.tensor]:
    """A program's strip, and its tile of columns. `lane` counts the groups that one step looks at."""
    column_tiles = tl.cast(ceil_div_by(grid.width, BLOCK), tl.int32)
    number = (program.to(tl.uint32) // column_tiles.to(tl.uint32)).to(tl.int32)
    if grid.offs is None:
        matrix = (number.to(tl.uint32) // grid.strips.to(tl.uint32)).to(tl.int32)
        index = number - matrix * grid.strips
        first = index.to(tl.int64) * BLOCK
        count = tl.minimum(grid.height - first, BLOCK).to(tl.int32)
        atoms_before = matrix.to(tl.int64) * ceil_div_by(grid.height, 4 * LENGTH)
        strip = Strip(
            number, matrix, matrix, index, first, count, count, grid.height, number * 0, atoms_before
        )
    else:
        strip = _walk_groups(number, grid, lane, LENGTH)
    return strip, program - number * column_tiles


@triton.jit
def _walk_groups(number: tl.tensor, grid: Grid, lane: tl.tensor, LENGTH: tl.constexpr) -> Strip:
    zero = number * 0
    group, start, strips_before, blocks_before, atoms_before = zero, zero, zero, zero, zero
    end = grid.height
    chunk = 0
    # The walk ends with the first chunk in which some group does not lie wholly before the strip.
    while (group == chunk) & (chunk < grid.groups):
        index = chunk + lane
        starts, ends = clamped_bounds(grid.offs, 1, index, grid.groups, start, grid.height)
        sizes = ends - starts
        strips = ceil_div_by(sizes, BLOCK)
        before = (strips_before + tl.cumsum(strips, 0) <= number) & (index < grid.groups)
        sizes = tl.where(before, sizes, 0)
        group += tl.sum(before.to(tl.int32), 0)
        start += tl.sum(sizes, 0)
        end = tl.min(tl.where(before, grid.height, ends), 0)
        strips_before += tl.sum(tl.where(before, strips, 0), 0)
        blocks_before += tl.sum(ceil_div_by(sizes, LENGTH), 0)
        atoms_before += tl.sum(ceil_div_by(sizes, 4 * LENGTH), 0)
        chunk += lane.shape[0]
    index = number - strips_before
    first = start + index * BLOCK
    count = tl.maximum(tl.minimum(end - first, BLOCK), 0)
    valid_rows = tl.where(group < grid.groups, count, 0)
    return Strip(
        number,
        zero,
        group,
        index,
        first.to(tl.int64),
        count,
        valid_rows,
        end - start,
        blocks_before,
        atoms_before,
    )


@triton.jit
def write_padded_ends(padded_ends: tl.tensor, grid: Grid, lane: tl.tensor, LENGTH: tl.constexpr) -> None:
    rows_seen, padded_seen = 0, 0
    for chunk in range(0, grid.groups, lane.shape[0]):
        index = chunk + lane
        starts, ends = clamped_bounds(grid.offs, 1, index, grid.groups, rows_seen, grid.height)
        padded = padded_seen + tl.cumsum(ceil_div_by(ends - starts, LENGTH), 0) * LENGTH
        tl.store(padded_ends + index, padded, index < grid.groups)
        rows_seen, padded_seen = tl.max(ends, 0), tl.max(padded, 0)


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
