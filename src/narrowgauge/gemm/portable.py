"""The GEMMs in portable Triton."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.backend import capability
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import tiles
from narrowgauge.gemm.group_sums import sum_groups
from narrowgauge.gemm.problem import Gemm
from narrowgauge.gemm.schedule import Problem, count_tiles, k_range, tile_coord
from narrowgauge.runtime.launch import Launch, launch

__all__ = ["gemm", "sum_groups"]

_BF16_BLOCK_K, _RANK_STEP = tl.constexpr(64), tl.constexpr(16)


@triton.jit(
    do_not_specialize=["groups", "stride_sa_kblock", "stride_sa_m", "stride_sb_group", "stride_sb_kblock"]
)
def portable_gemm(
    a: tl.tensor,
    stride_a_kblock: tl.int64,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    b: tl.tensor,
    stride_b_group: tl.int64,
    stride_b_kblock: tl.int64,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    a_scale: tl.tensor,
    stride_sa_kblock: tl.int64,
    stride_sa_m: tl.int64,
    b_scale: tl.tensor,
    stride_sb_group: tl.int64,
    stride_sb_kblock: tl.int64,
    stride_sb_n: tl.int64,
    row_scale: tl.tensor,
    group_scale: tl.tensor,
    bias: tl.tensor,
    bias_scale: tl.tensor,
    low_left: tl.tensor,
    low_right: tl.tensor,
    stride_low_group: tl.tensor,
    rank: tl.tensor,
    out: tl.tensor,
    stride_out_group: tl.int64,
    stride_out_m: tl.tensor,
    stride_out_n: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    B_SCALE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    K_GROUPED: tl.constexpr,
) -> None:
    """One tile of `a @ b.T`. In the strides' names, `sa` and `sb` are the scales of `a` and `b`."""
    SCALED: tl.constexpr = a_scale is not None
    BLOCK_M: tl.constexpr = BLOCK
    BLOCK_K: tl.constexpr = BLOCK if SCALED else _BF16_BLOCK_K
    problem = Problem(table, groups, rows, columns)
    if tl.program_id(0) >= count_tiles(problem, BLOCK_N, K_GROUPED):
        return
    group, first_row, row_end, first_column = tile_coord(
        tl.program_id(0), problem, BLOCK_N, GROUP_M, K_GROUPED
    )
    start, length = k_range(problem, group, k, K_GROUPED, SCALED)
    group, start = group.to(tl.int64), start.to(tl.int64)
    offs_m = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)
    offs_n = first_column.to(tl.int64) + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K).to(tl.int64)
    mask_m, mask_n = offs_m < row_end, offs_n < columns

    a += start * (stride_a_kblock if SCALED else stride_ak)
    b += start * (stride_b_kblock if SCALED else stride_bk) + group * stride_b_group
    a_offsets = offs_m[:, None] * stride_am + offs_k[None, :] * stride_ak
    b_offsets = offs_n[None, :] * stride_bn + offs_k[:, None] * stride_bk
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if SCALED:
        a_scale += start * stride_sa_kblock + offs_m * stride_sa_m
        b_scale += group * stride_sb_group + start * stride_sb_kblock
        for _ in range(length):
            a_tile = elements.dot_operand(tl.load(a + a_offsets, mask_m[:, None], other=0.0))
            b_tile = elements.dot_operand(tl.load(b + b_offsets, mask_n[None, :], other=0.0))
            scale = tl.load(a_scale, mask_m, other=0.0)[:, None]
            if B_SCALE_ROWS == 1:
                scale = scale * tl.load(b_scale + offs_n * stride_sb_n, mask_n, other=0.0)[None, :]
            else:
                scale = scale * tl.load(b_scale + first_column // BLOCK * stride_sb_n)
            # Promote after each K-block: FP8 tensor cores accumulate with fewer bits than float32.
            acc += tl.dot(a_tile, b_tile) * scale
            a, b = a + stride_a_kblock, b + stride_b_kblock
            a_scale, b_scale = a_scale + stride_sa_kblock, b_scale + stride_sb_kblock
    else:
        for k_offset in range(0, length, BLOCK_K):
            mask_k = offs_k < length - k_offset
            a_tile = tl.load(a + a_offsets, mask_m[:, None] & mask_k[None, :], other=0.0)
            b_tile = tl.load(b + b_offsets, mask_k[:, None] & mask_n[None, :], other=0.0)
            acc = tl.dot(a_tile, b_tile, acc)
            a, b = a + stride_a_kblock, b + stride_b_kblock

    if row_scale is not None:
        acc *= tl.load(row_scale + offs_m, mask_m & (group < groups), other=0.0)[:, None]
    if group_scale is not None:
        acc *= tl.load(group_scale + group, group < groups, other=0.0)
    if bias is not None:
        addend = tl.load(bias + group * columns + offs_n, mask_n & (group < groups), other=0.0)[None, :]
        if bias_scale is not None:
            addend = addend * tl.load(bias_scale + offs_m, mask_m & (group < groups), other=0.0)[:, None]
        acc += addend
    if low_left is not None:
        for first in range(0, tl.where(group < groups, rank, 0), _RANK_STEP):
            offs_r = first + tl.arange(0, _RANK_STEP)
            mask_r = offs_r < rank
            left = low_left + offs_m[:, None] * rank + offs_r[None, :]
            right = low_right + group * stride_low_group + offs_n[None, :] * rank + offs_r[:, None]
            acc = tl.dot(
                tl.load(left, mask_m[:, None] & mask_r[None, :], other=0.0),
                tl.load(right, mask_r[:, None] & mask_n[None, :], other=0.0),
                acc,
            )
    out += group * stride_out_group + offs_m[:, None] * stride_out_m + offs_n[None, :] * stride_out_n
    tl.store(out, acc.to(out.dtype.element_ty), mask_m[:, None] & mask_n[None, :])


def gemm(problem: Gemm) -> None:
    a, b, blocks, out, (bias, bias_scale, row_scale, group_scale, low_rank) = problem
    k_grouped, (rows, columns) = problem.is_k_grouped, out.shape[-2:]
    operands, k = (
        _fp8_operands(a, b, k_grouped) if a.is_blockwise else _bf16_operands(a.values, b.values, k_grouped)
    )
    config = tiles.portable_tiles(capability(out.device))
    row_tiles = blocks.groups * ceil_div(rows, BLOCK.value) if k_grouped else blocks.capacity
    arguments = (
        *(*operands, row_scale, group_scale, None if bias is None else bias.contiguous(), bias_scale),
        *((None,) * 4 if low_rank is None else low_rank.arguments()),
        *(out, out.stride(0) if k_grouped else 0, *out.stride()[-2:]),
        *(blocks.table, blocks.groups, rows if k_grouped else 0, columns, 0 if k_grouped else k),
    )
    programs = row_tiles * ceil_div(columns, config.block_n)
    constants = (b.height if b.is_blockwise else 0, config.block_n, config.group_m, k_grouped)
    launch(out.device, Launch(portable_gemm, programs, arguments, constants, config.warps, config.stages))


def _fp8_operands(a: Operand, b: Operand, k_grouped: bool) -> tuple[tuple[object, ...], int]:
    """Also K, in K-blocks."""
    group, scale_group = (0, 0) if k_grouped else (b.data.stride(1), b.scale.stride(1))
    return (
        *(elements.for_reading(a.data), a.data.stride(0), *a.data.stride()[2:]),
        *(elements.for_reading(b.data), group, b.data.stride(0), *b.data.stride()[2:]),
        *(a.scale, a.scale.stride(0), a.scale.stride(2)),
        *(b.scale, scale_group, b.scale.stride(0), b.scale.stride(2)),
    ), a.data.shape[0]


def _bf16_operands(a: torch.Tensor, b: torch.Tensor, k_grouped: bool) -> tuple[tuple[object, ...], int]:
    return (
        *(a, a.stride(1) * _BF16_BLOCK_K.value, *a.stride()),
        *(b, 0 if k_grouped else b.stride(0), b.stride(-1) * _BF16_BLOCK_K.value, *b.stride()[-2:]),
        *(None, 0, 0, None, 0, 0, 0),
    ), a.shape[1]
