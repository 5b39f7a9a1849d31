"""LoRA's thin GEMMs in Triton. Each reads its wide operand once: blockwise FP8 is widened in registers."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core import elements
from narrowgauge.core.formats import ceil_div, next_power_of_two
from narrowgauge.core.group_kernels import BLOCK, first_block, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.runtime.launch import Launch, launch

# Rows of a step or a program, warps, and stages.
_SHRINK, _GRADIENT = (64, 4, 3), (64, 4, 2)


@triton.jit
def _load_wide(
    x: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    has_row: tl.tensor,
    k_block: tl.tensor,
    width: tl.tensor,
    IS_BLOCKWISE: tl.constexpr,
) -> tl.tensor:
    """128 columns in bfloat16, without their scales."""
    stride_k_block, stride_row, stride_column = strides
    lane = tl.arange(0, BLOCK)[None, :]
    if IS_BLOCKWISE:
        codes = tl.load(x + k_block * stride_k_block + row * stride_row + lane, has_row, other=0.0)
        tile = elements.decode(codes.to(tl.uint8, bitcast=True), "e4m3", codes.dtype.is_fp8())
    else:
        column = k_block * BLOCK + lane
        tile = tl.load(x + row * stride_row + column * stride_column, has_row & (column < width), other=0.0)
    return tile.to(tl.bfloat16)


@triton.jit(do_not_specialize=["scales", "groups", "rows"])
def lora_shrink(
    x: tl.tensor,
    stride_k_block: tl.int64,
    stride_row: tl.tensor,
    stride_column: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    stride_group: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """BLOCK_M rows of a row block, by BLOCK_R of the rank."""
    RANK_TILES: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    tile, rank = tl.program_id(0) // RANK_TILES, tl.program_id(0) % RANK_TILES * BLOCK_R
    block, top = tile // (BLOCK // BLOCK_M), tile % (BLOCK // BLOCK_M) * BLOCK_M
    group, first, end = group_of(table, block), start_row(table, block) + top, start_row(table, block + 1)
    if group >= groups or first >= end:
        return
    row, rank = first.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None], rank + tl.arange(0, BLOCK_R)[None, :]
    factor += group.to(tl.int64) * stride_group + rank
    acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    strides = (stride_k_block, stride_row, stride_column)
    for step in range(tl.cdiv(width, BLOCK)):
        k_block = tl.cast(step, tl.int64)
        wide = _load_wide(x, strides, row, row < end, k_block, width, scales is not None)
        column = k_block * BLOCK + tl.arange(0, BLOCK)[:, None]
        thin = tl.load(factor + column * RANK, (column < width) & (rank < RANK), other=0.0)
        if scales is None:
            acc = tl.dot(wide, thin, acc)
        else:
            acc += tl.dot(wide, thin) * tl.load(scales + k_block * rows + row, row < end, other=0.0)
    out, inside, acc = out + row * RANK + rank, (row < end) & (rank < RANK), acc * scale
    if ADDS:
        acc += tl.load(out, inside, other=0.0)
    tl.store(out, acc.to(tl.bfloat16), inside)


@triton.jit(do_not_specialize=["scales", "gather", "groups", "rows"])
def lora_factor_gradient(
    x: tl.tensor,
    stride_k_block: tl.int64,
    stride_row: tl.tensor,
    stride_column: tl.tensor,
    scales: tl.tensor,
    gather: tl.tensor,
    thin: tl.tensor,
    out: tl.tensor,
    stride_out_group: tl.int64,
    stride_out_column: tl.tensor,
    stride_out_rank: tl.tensor,
    out_rank: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One group's sum for 128 columns. The groups come first, so that a gathered row is still in L2."""
    RANK_TILES: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    tile, rank = tl.program_id(0) // RANK_TILES, tl.program_id(0) % RANK_TILES * BLOCK_R
    group, k_block = tile % groups, (tile // groups).to(tl.int64)
    rank += tl.arange(0, BLOCK_R)[None, :]
    start, end = start_row(table, first_block(table, group)), start_row(table, first_block(table, group + 1))
    acc = tl.zeros([BLOCK, BLOCK_R], tl.float32)
    strides = (stride_k_block, stride_row, stride_column)
    for first in range(start, end, BLOCK_M):
        row = (first + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        source = row if gather is None else tl.load(gather + row, row < end, other=0)
        wide = _load_wide(x, strides, source, row < end, k_block, width, scales is not None)
        own = tl.load(thin + row * RANK + rank, (row < end) & (rank < RANK), other=0.0)
        if scales is not None:
            own = (own * tl.load(scales + k_block * rows + row, row < end, other=0.0)).to(tl.bfloat16)
        acc = tl.dot(tl.trans(wide), own, acc)
    column = k_block * BLOCK + tl.arange(0, BLOCK)[:, None]
    out += group * stride_out_group + column * stride_out_column + rank.to(tl.int64) * stride_out_rank
    tl.store(out, acc.to(out.dtype.element_ty), (column < width) & (rank < out_rank))


def shrink(wide: Operand, factor: Tensor, scale: float, out: Tensor, blocks: RowBlocks, adds: bool) -> None:
    (rank, block_r, rank_tiles), (block_m, warps, stages) = _rank_tiles(out), _SHRINK
    sizes = (blocks.table, blocks.groups, blocks.rows, factor.shape[1])
    arguments = (*_describe(wide), factor, factor.stride(0), out, scale, *sizes)
    programs = blocks.capacity * (BLOCK.value // block_m) * rank_tiles
    launch(
        out.device, Launch(lora_shrink, programs, arguments, (rank, block_r, block_m, adds), warps, stages)
    )


def factor_gradient(
    wide: Operand, thin: Tensor, out: Tensor, blocks: RowBlocks, gather: Tensor | None
) -> None:
    (rank, block_r, rank_tiles), (block_m, warps, stages) = _rank_tiles(thin), _GRADIENT
    sizes = (blocks.table, blocks.groups, blocks.rows, out.shape[1])
    arguments = (*_describe(wide), gather, thin, out, *out.stride(), out.shape[2], *sizes)
    programs = blocks.groups * ceil_div(out.shape[1], BLOCK.value) * rank_tiles
    launch(
        out.device, Launch(lora_factor_gradient, programs, arguments, (rank, block_r, block_m), warps, stages)
    )


def dense_gradient(wide: Tensor, thin: Tensor, out: Tensor) -> None:
    """One group would keep only a few of our programs busy. cuBLAS splits the sum over the rows."""
    out.copy_((wide.T @ thin)[:, : out.shape[1]])


def _rank_tiles(thin: Tensor) -> tuple[int, int, int]:
    rank = int(thin.shape[1])
    block_r = min(max(next_power_of_two(rank), 16), 64)
    return rank, block_r, ceil_div(rank, block_r)


def _describe(wide: Operand) -> tuple[object, ...]:
    if wide.is_blockwise:
        return elements.for_reading(wide.data), wide.data.stride(0), BLOCK.value, 1, wide.scale
    return wide.data, 0, *wide.data.stride(), None
