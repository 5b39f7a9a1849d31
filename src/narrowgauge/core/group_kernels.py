"""Writing and reading the table of row blocks on the device. `RowBlocks` describes it."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import formats, groups
from narrowgauge.runtime.launch import Launch, launch

BLOCK = tl.constexpr(formats.BLOCK)
_START_ROW = tl.constexpr(groups.START_ROW)
_GROUP = tl.constexpr(groups.GROUP)
_FIRST_BLOCK = tl.constexpr(groups.FIRST_BLOCK)
_LINES, _CHUNK = tl.constexpr(8), tl.constexpr(128)


@triton.jit
def start_row(table: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(table + 3 * block + _START_ROW)


@triton.jit
def group_of(table: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(table + 3 * block + _GROUP)


@triton.jit
def first_block(table: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.load(table + 3 * group + _FIRST_BLOCK)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def clamped_bounds(
    offs: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    group_count: tl.tensor,
    least: tl.tensor,
    rows: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The starts and ends of a run of groups. Group `group_count` is the tail, and later ones are empty."""
    offset = offs + index.to(tl.int64) * stride
    ends = tl.load(offset, index < group_count, other=rows)
    starts = tl.load(offset - stride, (index > 0) & (index <= group_count), other=rows)
    starts = tl.where(index == 0, 0, starts)
    return (
        tl.minimum(tl.maximum(tl.associative_scan(starts, 0, _larger), least), rows),
        tl.minimum(tl.maximum(tl.associative_scan(ends, 0, _larger), least), rows),
    )


@triton.jit(do_not_specialize=["offs", "stride", "used", "rows", "group_count", "lines"])
def plan_row_blocks(
    offs: tl.tensor,
    stride: tl.tensor,
    used: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    group_count: tl.tensor,
    lines: tl.tensor,
) -> None:
    """Each program fills a few lines, and walks all the groups to do so."""
    if used is not None:
        rows = tl.minimum(tl.maximum(tl.load(used), 0), rows)
    line = tl.program_id(0) * _LINES + tl.arange(0, _LINES)
    row_offset = tl.zeros([_LINES], tl.int32)
    group = tl.zeros([_LINES], tl.int32)
    blocks_before = tl.zeros([_LINES], tl.int32)
    rows_seen = 0
    blocks_seen = 0
    for chunk in range(0, group_count + 1, _CHUNK):
        index = chunk + tl.arange(0, _CHUNK)
        starts, ends = clamped_bounds(offs, stride, index, group_count, rows_seen, rows)
        counts = (ends - starts + BLOCK - 1) // BLOCK
        block_ends = blocks_seen + tl.cumsum(counts, 0)

        # A block starts at 128 times its number, less the padding of the groups that ended before it.
        ended = (block_ends[None, :] <= line[:, None]) & (index < group_count)[None, :]
        row_offset += tl.sum(tl.where(ended, (ends - starts - counts * BLOCK)[None, :], 0), 1)
        group += tl.sum(ended.to(tl.int32), 1)
        blocks_before += tl.sum(tl.where(index[None, :] < line[:, None], counts[None, :], 0), 1)
        rows_seen = tl.max(ends, 0)
        blocks_seen = tl.max(block_ends, 0)
    tl.store(table + 3 * line + _START_ROW, tl.minimum(line * BLOCK + row_offset, rows), line < lines)
    tl.store(table + 3 * line + _GROUP, group, line < lines)
    tl.store(table + 3 * line + _FIRST_BLOCK, tl.where(line < lines - 1, blocks_before, 0), line < lines)


def fill_table(offs: torch.Tensor, blocks: groups.RowBlocks, used: torch.Tensor | None = None) -> None:
    table, rows, group_count = blocks
    lines = table.shape[0]
    programs = formats.ceil_div(lines, _LINES.value)
    launch(
        offs.device,
        Launch(plan_row_blocks, programs, (offs, offs.stride(0), used, table, rows, group_count, lines)),
    )
