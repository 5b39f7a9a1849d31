"""The bias gradient: column sums of each group, in a fixed order and without atomics."""

import torch
import triton
import triton.language as tl

from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import first_block, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.runtime.launch import Launch, launch

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(128)


@triton.jit(do_not_specialize=["groups"])
def sum_row_segments(
    x: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    OF_BLOCKS: tl.constexpr,
) -> None:
    """Sum the rows of each block or, with `OF_BLOCKS`, the block sums of each group."""
    column_tiles = tl.cdiv(width, _COLUMNS)
    segment = tl.program_id(0) // column_tiles
    column = (tl.program_id(0) % column_tiles).to(tl.int64) * _COLUMNS + tl.arange(0, _COLUMNS)
    if OF_BLOCKS:
        start, end = first_block(table, segment), first_block(table, segment + 1)
    else:
        start = start_row(table, segment)
        end = tl.where(group_of(table, segment) < groups, start_row(table, segment + 1), start)
    total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for first in range(start, end, _ROWS):
        row = (first + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
        inside = (row < end) & (column < width)[None, :]
        total += tl.load(x + row * x_row + column[None, :] * x_column, inside, other=0.0).to(tl.float32)
    tl.store(
        out + segment.to(tl.int64) * width + column, tl.sum(total, 0).to(out.dtype.element_ty), column < width
    )


def sum_groups(x: torch.Tensor, blocks: RowBlocks, out: torch.Tensor, of_blocks: bool) -> None:
    """Rows take two passes, so that one large group still fills the GPU."""
    if not of_blocks:
        block_sums = x.new_empty((blocks.capacity, x.shape[1]), dtype=torch.float32)
        _launch(x, blocks, block_sums, of_blocks=False)
    _launch(x if of_blocks else block_sums, blocks, out, of_blocks=True)


def _launch(x: torch.Tensor, blocks: RowBlocks, out: torch.Tensor, *, of_blocks: bool) -> None:
    programs = out.shape[0] * ceil_div(x.shape[1], _COLUMNS.value)
    arguments = (x, *x.stride(), out, blocks.table, blocks.groups, x.shape[1])
    launch(x.device, Launch(sum_row_segments, programs, arguments, (of_blocks,)))
