"""The GEMMs in portable Triton. `Products` describes each function."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.backend import capability
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import tiles
from narrowgauge.gemm.group_sums import sum_groups
from narrowgauge.gemm.products import NO_FACTORS, Factors
from narrowgauge.gemm.schedule import Problem, count_tiles, k_range, tile_coord
from narrowgauge.runtime.launch import Launch, launch

__all__ = ["bf16_mm", "bf16_weight_grad", "fp8_mm", "fp8_weight_grad", "sum_groups"]

_BF16_BLOCK_K = tl.constexpr(64)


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
    row_factors: tl.tensor,
    group_factors: tl.tensor,
    bias: tl.tensor,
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

    if row_factors is not None:
        acc *= tl.load(row_factors + offs_m, mask_m & (group < groups), other=0.0)[:, None]
    if group_factors is not None:
        acc *= tl.load(group_factors + group, group < groups, other=0.0)
    if bias is not None:
        acc += tl.load(bias + group * columns + offs_n, mask_n & (group < groups), other=0.0)[None, :]
    out += group * stride_out_group + offs_m[:, None] * stride_out_m + offs_n[None, :] * stride_out_n
    tl.store(out, acc.to(out.dtype.element_ty), mask_m[:, None] & mask_n[None, :])


def fp8_mm(a: Operand, b: Operand, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    _launch(_fp8_operands(a, b, stacked=True), a.data.shape[0], blocks, bias, out, b.height)


def fp8_weight_grad(a: Operand, b: Operand, blocks: RowBlocks, out: torch.Tensor) -> None:
    _launch(_fp8_operands(a, b, stacked=False), 0, blocks, None, out, b.height)


def bf16_mm(
    x: torch.Tensor,
    w: torch.Tensor,
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    factors: Factors = NO_FACTORS,
) -> None:
    _launch(_bf16_operands(x, w.mT, w.stride(0), factors), x.shape[1], blocks, bias, out)


def bf16_weight_grad(
    a: torch.Tensor, b: torch.Tensor, blocks: RowBlocks, out: torch.Tensor, factors: Factors = NO_FACTORS
) -> None:
    _launch(_bf16_operands(a.T, b.T, 0, factors), 0, blocks, None, out)


def _fp8_operands(a: Operand, b: Operand, stacked: bool) -> tuple[object, ...]:
    return (
        *(elements.for_reading(a.data), a.data.stride(0), *a.data.stride()[2:]),
        *(elements.for_reading(b.data), b.data.stride(1) * stacked, b.data.stride(0), *b.data.stride()[2:]),
        *(a.scale, a.scale.stride(0), a.scale.stride(2)),
        *(b.scale, b.scale.stride(1) * stacked, b.scale.stride(0), b.scale.stride(2)),
        *NO_FACTORS,
    )


def _bf16_operands(a: torch.Tensor, b: torch.Tensor, b_group: int, factors: Factors) -> tuple[object, ...]:
    return (
        *(a, a.stride(1) * _BF16_BLOCK_K.value, *a.stride()),
        *(b, b_group, b.stride(-1) * _BF16_BLOCK_K.value, *b.stride()[-2:]),
        *(None, 0, 0, None, 0, 0, 0),
        *factors,
    )


def _launch(
    operands: tuple[object, ...],
    k: int,
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    b_height: int = 0,
) -> None:
    k_grouped = out.dim() == 3
    rows, columns = out.shape[-2:]
    config = tiles.portable_tiles(capability(out.device))
    row_tiles = blocks.groups * ceil_div(rows, BLOCK.value) if k_grouped else blocks.capacity
    arguments = (
        *operands,
        None if bias is None else bias.contiguous(),
        *(out, out.stride(0) if k_grouped else 0, *out.stride()[-2:]),
        *(blocks.table, blocks.groups, rows if k_grouped else 0, columns, k),
    )
    programs = row_tiles * ceil_div(columns, config.block_n)
    constants = (b_height, config.block_n, config.group_m, k_grouped)
    launch(out.device, Launch(portable_gemm, programs, arguments, constants, config.warps, config.stages))
