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


@triton.jit(do_not_specialize=["index", "rows"])
def gather_token_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, HEIGHT)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) // row_tiles).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < width)
    token = tl.load(index + row, row < rows, other=0)
    values = tl.load(x + token * row_stride + column * column_stride, inside)
    tl.store(out + row * width + column, values.to(tl.float32).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["index", "tokens", "rows"])
def gather_token_panels(
    data: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
) -> None:
    row_tiles = tl.cdiv(rows, BLOCK)
    panel = (tl.program_id(0) // row_tiles).to(tl.int64)
    row = tl.program_id(0) % row_tiles * BLOCK + tl.arange(0, BLOCK)[:, None]
    source, target = panel * tokens + tl.load(index + row, row < rows, other=0), panel * rows + row
    byte = tl.arange(0, BLOCK)[None, :]
    codes, scale = tl.load(data + source * BLOCK + byte), tl.load(scales + source)
    tl.store(out + target * BLOCK + byte, codes, row < rows)
    tl.store(out_scales + target, scale, row < rows)


@triton.jit(do_not_specialize=["row_weights", "index", "tokens"])
def sum_token_rows(
    first: tl.tensor,
    second: tl.tensor,
    row_weights: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, WIDTH)
    token = (tl.program_id(0) // column_tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % column_tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (column < width)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for slot in tl.range(0, SLOTS, loop_unroll_factor=4):
        row = tl.load(index + token * SLOTS + slot, token < tokens, other=-1)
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
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    is_unused = tl.load(expert_of_row + row, row < rows, other=0) < 0
    if tl.max(is_unused.to(tl.int32)) > 0:
        for first in range(0, width, WIDTH):
            column = first + tl.arange(0, WIDTH)[None, :]
            tl.store(out + row * width + column, 0.0, is_unused & (column < width))


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    arguments = (x, *x.stride(), index, out, *out.shape)
    launch(x.device, Launch(gather_token_rows, count_tiles(out, _GATHERED_TILE), arguments, _GATHERED_TILE))


def gather_panels(x: Operand, index: Tensor, out: Operand) -> None:
    panels, _, tokens = x.scale.shape
    source, target = x.data.view(torch.uint8), out.data.view(torch.uint8)
    arguments = (source, x.scale, index, target, out.scale, tokens, len(index))
    launch(index.device, Launch(gather_token_panels, panels * ceil_div(len(index), BLOCK.value), arguments))


def sum_rows(parts: Sequence[Tensor], index: Tensor, out: Tensor, row_weights: Tensor | None = None) -> None:
    arguments = (parts[0], parts[1] if len(parts) > 1 else None, row_weights, index, out, *out.shape)
    constants = (index.shape[1], *_SUMMED_TILE)
    launch(out.device, Launch(sum_token_rows, count_tiles(out, _SUMMED_TILE), arguments, constants, stages=1))


def clear_rows(expert_of_row: Tensor, out: Tensor) -> None:
    programs = ceil_div(len(out), _CLEARED_TILE[0])
    launch(out.device, Launch(clear_unused_rows, programs, (expert_of_row, out, *out.shape), _CLEARED_TILE))


def count_tiles(matrix: Tensor, tile: tuple[int, int]) -> int:
    return ceil_div(matrix.shape[0], tile[0]) * ceil_div(matrix.shape[1], tile[1])
