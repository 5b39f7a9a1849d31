"""Which part of a grouped product each tile computes. The portable and the Hopper kernels share this.

A tile has at most 128 rows. In a forward product the groups split the output's rows. In a weight gradient
(`BY_DEPTH`) they split the dimension that is summed over, and each group has an output matrix of its own.

Without a table, the groups are equal shards of the rows, which share one matrix. Their tiles take turns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core.group_kernels import BLOCK, first_block, group_of, start_row


class Problem(NamedTuple):
    table: tl.tensor  # of row blocks
    groups: tl.tensor
    rows: tl.tensor  # of one output matrix; read only with BY_DEPTH, or of one shard
    columns: tl.tensor


class Share(NamedTuple):
    """The tiles of one launch."""

    first: tl.tensor
    end: tl.tensor


class Place(NamedTuple):
    """Where a tile lies."""

    group: tl.tensor
    row: tl.tensor
    row_end: tl.tensor
    column: tl.tensor


@triton.jit
def count_tiles(problem: Problem, WIDTH: tl.constexpr, BY_DEPTH: tl.constexpr) -> tl.tensor:
    if BY_DEPTH or problem.table is None:
        row_tiles = problem.groups * ((problem.rows + BLOCK - 1) // BLOCK)
    else:
        row_tiles = first_block(problem.table, problem.groups + 1)
    return row_tiles * ((problem.columns + WIDTH - 1) // WIDTH)


@triton.jit
def own_tiles(
    problem: Problem, share: Share, WIDTH: tl.constexpr, BY_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of a persistent program's loop."""
    return share.first + tl.program_id(0), tl.minimum(share.end, count_tiles(problem, WIDTH, BY_DEPTH))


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
    elif problem.table is None:
        row_tiles = problem.groups * ((rows + BLOCK - 1) // BLOCK)
        row_tile, column_tile = walk_bands(tile, row_tiles, column_tiles, BAND)
        start = row_tile % problem.groups * rows
        group, row = tile * 0, start + row_tile // problem.groups * BLOCK
        row_end = tl.minimum(row + BLOCK, start + rows)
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
