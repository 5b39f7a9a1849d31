"""Which part of a grouped product each tile computes. The portable and the Hopper kernels share this.

A tile has at most 128 rows. In a forward product the groups split the output's rows. In a weight gradient
(`BY_DEPTH`) they split the dimension that is summed over, and each group has an output matrix of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core.group_kernels import BLOCK, first_block, group_of, start_row


class Problem(NamedTuple):
    table: tl.tensor  # of row blocks
    groups: tl.tensor
    rows: tl.tensor  # of one output matrix; read only with BY_DEPTH
    columns: tl.tensor


class Place(NamedTuple):
    """Where a tile lies."""

    group: tl.tensor
    row: tl.tensor
    row_end: tl.tensor
    column: tl.tensor


@triton.jit
def count_tiles(problem: Problem, WIDTH: tl.constexpr, BY_DEPTH: tl.constexpr) -> tl.tensor:
    table, groups, rows, columns = problem
    row_tiles = groups * ((rows + BLOCK - 1) // BLOCK) if BY_DEPTH else first_block(table, groups + 1)
    return row_tiles * ((columns + WIDTH - 1) // WIDTH)


@triton.jit
def walk_bands(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Visit a group's tiles in even bands of rows, so that those running together share operands in L2."""
    bands = (row_tiles + BAND - 1) // BAND
    full_height = (row_tiles + bands - 1) // bands
    first_row = tile // (full_height * column_tiles) * full_height
    within = tile - first_row * column_tiles
    height = tl.minimum(full_height, row_tiles - first_row)
    column = within // height
    return first_row + within - column * height, column


@triton.jit
def locate(
    tile: tl.tensor, problem: Problem, WIDTH: tl.constexpr, BAND: tl.constexpr, BY_DEPTH: tl.constexpr
) -> Place:
    table, rows, columns = problem.table, problem.rows, problem.columns
    column_tiles = (columns + WIDTH - 1) // WIDTH
    if BY_DEPTH:
        row_tiles = (rows + BLOCK - 1) // BLOCK
        group = tile // (row_tiles * column_tiles)
        row_tile, column_tile = walk_bands(
            tile - group * row_tiles * column_tiles, row_tiles, column_tiles, BAND
        )
        row = row_tile * BLOCK
        row_end = tl.minimum(row + BLOCK, rows)
    else:
        group = group_of(table, tile // column_tiles)
        first = first_block(table, group)
        row_tiles = first_block(table, group + 1) - first
        row_tile, column_tile = walk_bands(tile - first * column_tiles, row_tiles, column_tiles, BAND)
        row, row_end = start_row(table, first + row_tile), start_row(table, first + row_tile + 1)
    return Place(group, row, row_end, column_tile * WIDTH)


@triton.jit
def summed_range(
    problem: Problem, group: tl.tensor, depth: tl.tensor, BY_DEPTH: tl.constexpr, IN_PANELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of what a tile sums over, in panels or else in elements. The tail sums nothing."""
    table, groups = problem.table, problem.groups
    if BY_DEPTH:
        start, end = first_block(table, group), first_block(table, group + 1)
        if not IN_PANELS:
            start, end = start_row(table, start), start_row(table, end)
    else:
        start, end = group * 0, depth * (group < groups).to(tl.int32)
    return start, end - start
