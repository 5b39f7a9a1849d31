"""Moving rows to their experts and back. Both directions gather, so neither needs atomics.

A token is read k times, so programs that read tokens go down the rows first, and find it again in L2.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.operand import Operand
from narrowgauge.runtime.launch import Launch, launch

_GATHERED_TILE = (32, 256)
_SUMMED_TILE = (4, 512)
_CLEARED_TILE = (16, 512)
_SCATTERED_TILE = (16, 512)
_TAIL_PROGRAMS, _TAIL_WIDTH = 1024, 1024


@triton.jit(do_not_specialize=["index", "used", "rows"])
def gather_token_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, BLOCK_M)
    if used is not None and tl.program_id(0) % row_tiles * BLOCK_M >= tl.load(used):
        return
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = (tl.program_id(0) // row_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (row < rows) & (column < width)
    token = tl.load(index + row, row < rows, other=0)
    values = tl.load(x + token * row_stride + column * column_stride, inside)
    tl.store(out + row * width + column, values.to(tl.float32).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["index", "used", "tokens", "rows"])
def gather_token_blocks(
    data: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    used: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
) -> None:
    row_tiles = tl.cdiv(rows, BLOCK)
    if used is not None and tl.program_id(0) % row_tiles * BLOCK >= tl.load(used):
        return
    k_block = (tl.program_id(0) // row_tiles).to(tl.int64)
    row = tl.program_id(0) % row_tiles * BLOCK + tl.arange(0, BLOCK)[:, None]
    source, target = k_block * tokens + tl.load(index + row, row < rows, other=0), k_block * rows + row
    byte = tl.arange(0, BLOCK)[None, :]
    codes, scale = tl.load(data + source * BLOCK + byte), tl.load(scales + source)
    tl.store(out + target * BLOCK + byte, codes, row < rows)
    tl.store(out_scales + target, scale, row < rows)


@triton.jit(do_not_specialize=["row_weights", "index", "used", "tokens"])
def sum_token_rows(
    first: tl.tensor,
    second: tl.tensor,
    row_weights: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (token < tokens) & (column < width)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    end = None if used is None else tl.load(used)
    for slot in tl.range(0, SLOTS, loop_unroll_factor=4):
        row = token * SLOTS + slot
        if index is not None:
            row = tl.load(index + row, token < tokens, other=-1)
        if used is not None:
            row = tl.where(row < end, row, -1)
        offset, exists = row * width + column, inside & (row >= 0)
        weight = 1.0 if row_weights is None else tl.load(row_weights + row, row >= 0, other=0.0)
        total += tl.load(first + offset, exists, other=0.0).to(tl.float32) * weight
        if second is not None:
            total += tl.load(second + offset, exists, other=0.0).to(tl.float32) * weight
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["expert_of_row", "rows"])
def clear_unused_rows(
    expert_of_row: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_unused = tl.load(expert_of_row + row, row < rows, other=0) < 0
    if tl.max(is_unused.to(tl.int32)) > 0:
        for first in range(0, width, BLOCK_N):
            column = first + tl.arange(0, BLOCK_N)[None, :]
            tl.store(out + row * width + column, 0.0, is_unused & (column < width))


@triton.jit(do_not_specialize=["used", "rows"])
def clear_tail_rows(
    out: tl.tensor, used: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    """The grid is fixed, since most calls have no tail."""
    first = 0 if used is None else tl.minimum(tl.maximum(tl.load(used), 0), rows)
    for row in range(first + tl.program_id(0), rows, tl.num_programs(0)):
        for start in range(0, width, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)
            tl.store(out + tl.cast(row, tl.int64) * width + column, 0.0, column < width)


@triton.jit(do_not_specialize=["targets", "rows", "out_rows"])
def scatter_chunk_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, BLOCK_N)
    row = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    target = tl.load(targets + row, row < rows, other=-1)
    inside = (target >= 0) & (target < out_rows) & (column < width)
    tl.store(out + target * width + column, tl.load(x + row * row_stride + column, inside), inside)


def gather_rows(x: Tensor, index: Tensor, out: Tensor, used: Tensor | None = None) -> None:
    arguments = (x, *x.stride(), index, out, used, *out.shape)
    launch(
        x.device, Launch(gather_token_rows, count_tiles(out.shape, _GATHERED_TILE), arguments, _GATHERED_TILE)
    )


def gather_blockwise(x: Operand, index: Tensor, out: Operand, used: Tensor | None = None) -> None:
    (k_blocks, _, tokens), rows = x.scale.shape, index.shape[0]
    arguments = (
        x.data.view(torch.uint8),
        x.scale,
        index,
        out.data.view(torch.uint8),
        out.scale,
        used,
        tokens,
        rows,
    )
    launch(index.device, Launch(gather_token_blocks, k_blocks * ceil_div(rows, BLOCK.value), arguments))


def scatter_rows(x: Tensor, targets: Tensor, out: Tensor) -> None:
    arguments = (x, x.stride(0), targets, out, x.shape[0], *out.shape)
    programs = count_tiles(x.shape, _SCATTERED_TILE)
    launch(x.device, Launch(scatter_chunk_rows, programs, arguments, _SCATTERED_TILE))


def sum_rows(
    terms: Sequence[Tensor],
    index: Tensor,
    out: Tensor,
    row_weights: Tensor | None = None,
    used: Tensor | None = None,
) -> None:
    arguments = (terms[0], terms[1] if len(terms) > 1 else None, row_weights, index, out, used, *out.shape)
    programs, constants = count_tiles(out.shape, _SUMMED_TILE), (index.shape[1], *_SUMMED_TILE)
    launch(out.device, Launch(sum_token_rows, programs, arguments, constants, stages=1))


def sum_slots(rows: Tensor, slots: int, out: Tensor) -> None:
    arguments, programs = (
        (rows, None, None, None, out, None, *out.shape),
        count_tiles(out.shape, _SUMMED_TILE),
    )
    launch(out.device, Launch(sum_token_rows, programs, arguments, (slots, *_SUMMED_TILE), stages=1))


def clear_rows(expert_of_row: Tensor, out: Tensor) -> None:
    programs = ceil_div(out.shape[0], _CLEARED_TILE[0])
    launch(out.device, Launch(clear_unused_rows, programs, (expert_of_row, out, *out.shape), _CLEARED_TILE))


def clear_tail(out: Tensor, used: Tensor | None) -> None:
    programs = _TAIL_PROGRAMS if out.is_cuda else 2
    launch(out.device, Launch(clear_tail_rows, programs, (out, used, *out.shape), (_TAIL_WIDTH,)))


def count_tiles(shape: Sequence[int], tile: tuple[int, int]) -> int:
    return ceil_div(shape[0], tile[0]) * ceil_div(shape[1], tile[1])
