"""The tile scheduler of the grouped GEMM, shared by the portable and the Hopper kernels.

A tile has at most BLOCK_M = 128 rows. In an M-grouped GEMM (fprop, dgrad) the groups split the output's rows.
In a K-grouped one (wgrad) they split the reduction dimension, and each has an output matrix of its own.

Without a table, the groups are equal shards of the rows, which share one `b`. Their tiles are interleaved.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core.group_kernels import BLOCK as BLOCK_M
from narrowgauge.core.group_kernels import first_block, group_of, start_row


class Problem(NamedTuple):
    table: tl.tensor  # of row blocks
    groups: tl.tensor
    rows: tl.tensor  # of one output matrix; read only with K_GROUPED, or of one shard
    columns: tl.tensor


class TileCoord(NamedTuple):
    """A tile's group, and its position in the output, in elements."""

    group: tl.tensor
    row: tl.tensor
    row_end: tl.tensor
    column: tl.tensor


@triton.jit
def count_tiles(problem: Problem, BLOCK_N: tl.constexpr, K_GROUPED: tl.constexpr) -> tl.tensor:
    if K_GROUPED or problem.table is None:
        row_tiles = problem.groups * ((problem.rows + BLOCK_M - 1) // BLOCK_M)
    else:
        row_tiles = first_block(problem.table, problem.groups + 1)
    return row_tiles * ((problem.columns + BLOCK_N - 1) // BLOCK_N)


@triton.jit
def swizzle_tile(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Grouped ordering: column by column in runs of at most GROUP_M tile rows, for reuse in L2."""
    swizzle_groups = (row_tiles + GROUP_M - 1) // GROUP_M
    full_size = (row_tiles + swizzle_groups - 1) // swizzle_groups
    first_row = tile // (full_size * column_tiles) * full_size
    within = tile - first_row * column_tiles
    size = tl.minimum(full_size, row_tiles - first_row)
    column = within // size
    return first_row + within - column * size, column


@triton.jit
def tile_coord(
    tile: tl.tensor, problem: Problem, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr, K_GROUPED: tl.constexpr
) -> TileCoord:
    table, rows, columns = problem.table, problem.rows, problem.columns
    column_tiles = (columns + BLOCK_N - 1) // BLOCK_N
    if K_GROUPED:
        row_tiles = (rows + BLOCK_M - 1) // BLOCK_M
        group = tile // (row_tiles * column_tiles)
        row_tile, column_tile = swizzle_tile(
            tile - group * row_tiles * column_tiles, row_tiles, column_tiles, GROUP_M
        )
        row = row_tile * BLOCK_M
        row_end = tl.minimum(row + BLOCK_M, rows)
    elif problem.table is None:
        row_tiles = problem.groups * ((rows + BLOCK_M - 1) // BLOCK_M)
        row_tile, column_tile = swizzle_tile(tile, row_tiles, column_tiles, GROUP_M)
        start = row_tile % problem.groups * rows
        group, row = tile * 0, start + row_tile // problem.groups * BLOCK_M
        row_end = tl.minimum(row + BLOCK_M, start + rows)
    else:
        group = group_of(table, tile // column_tiles)
        first = first_block(table, group)
        row_tiles = first_block(table, group + 1) - first
        row_tile, column_tile = swizzle_tile(tile - first * column_tiles, row_tiles, column_tiles, GROUP_M)
        row, row_end = start_row(table, first + row_tile), start_row(table, first + row_tile + 1)
    return TileCoord(group, row, row_end, column_tile * BLOCK_N)


@triton.jit
def k_range(
    problem: Problem, group: tl.tensor, k: tl.tensor, K_GROUPED: tl.constexpr, IN_K_BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of a tile's reduction, in K-blocks or elements. The tail's is empty."""
    table, groups = problem.table, problem.groups
    if K_GROUPED:
        start, end = first_block(table, group), first_block(table, group + 1)
        if not IN_K_BLOCKS:
            start, end = start_row(table, start), start_row(table, end)
    else:
        start, end = group * 0, k * (group < groups).to(tl.int32)
    return start, end - start
