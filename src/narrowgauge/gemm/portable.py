"""The products in portable Triton. `Products` describes each function."""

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
from narrowgauge.gemm.schedule import Problem, count_tiles, locate, summed_range
from narrowgauge.runtime.launch import Launch, launch

__all__ = ["bf16_mm", "bf16_weight_grad", "fp8_mm", "fp8_weight_grad", "sum_groups"]

_BF16_STEP = tl.constexpr(64)


@triton.jit(do_not_specialize=["groups", "a_scale_step", "a_scale_row", "b_scale_group", "b_scale_step"])
def portable_gemm(
    a: tl.tensor,
    a_step: tl.int64,
    a_row: tl.tensor,
    a_element: tl.tensor,
    b: tl.tensor,
    b_group: tl.int64,
    b_step: tl.int64,
    b_row: tl.tensor,
    b_element: tl.tensor,
    a_scale: tl.tensor,
    a_scale_step: tl.int64,
    a_scale_row: tl.int64,
    b_scale: tl.tensor,
    b_scale_group: tl.int64,
    b_scale_step: tl.int64,
    b_scale_row: tl.int64,
    row_factors: tl.tensor,
    group_factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_group: tl.int64,
    out_row: tl.tensor,
    out_column: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    B_HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BAND: tl.constexpr,
    BY_DEPTH: tl.constexpr,
) -> None:
    """One tile of `a @ b.T`. Arguments like `a_row` are strides; a step is a turn of the loop."""
    SCALED: tl.constexpr = a_scale is not None
    STEP: tl.constexpr = BLOCK if SCALED else _BF16_STEP
    problem = Problem(table, groups, rows, columns)
    if tl.program_id(0) >= count_tiles(problem, WIDTH, BY_DEPTH):
        return
    group, first_row, row_end, first_column = locate(tl.program_id(0), problem, WIDTH, BAND, BY_DEPTH)
    start, length = summed_range(problem, group, depth, BY_DEPTH, SCALED)
    group, start = group.to(tl.int64), start.to(tl.int64)
    row = first_row.to(tl.int64) + tl.arange(0, BLOCK)
    column = first_column.to(tl.int64) + tl.arange(0, WIDTH)
    element = tl.arange(0, STEP).to(tl.int64)
    in_rows, in_columns = row < row_end, column < columns

    a += start * (a_step if SCALED else a_element)
    b += start * (b_step if SCALED else b_element) + group * b_group
    a_tile = row[:, None] * a_row + element[None, :] * a_element
    b_tile = column[None, :] * b_row + element[:, None] * b_element
    total = tl.zeros([BLOCK, WIDTH], tl.float32)
    if SCALED:
        a_scale += start * a_scale_step + row * a_scale_row
        b_scale += group * b_scale_group + start * b_scale_step
        for _ in range(length):
            left = elements.dot_operand(tl.load(a + a_tile, in_rows[:, None], other=0.0))
            right = elements.dot_operand(tl.load(b + b_tile, in_columns[None, :], other=0.0))
            scale = tl.load(a_scale, in_rows, other=0.0)[:, None]
            if B_HEIGHT == 1:
                scale = scale * tl.load(b_scale + column * b_scale_row, in_columns, other=0.0)[None, :]
            else:
                scale = scale * tl.load(b_scale + first_column // BLOCK * b_scale_row)
            # A fresh sum for each panel: FP8 tensor cores accumulate with fewer bits than float32.
            total += tl.dot(left, right) * scale
            a, b, a_scale, b_scale = a + a_step, b + b_step, a_scale + a_scale_step, b_scale + b_scale_step
    else:
        for done in range(0, length, STEP):
            in_depth = element < length - done
            left = tl.load(a + a_tile, in_rows[:, None] & in_depth[None, :], other=0.0)
            right = tl.load(b + b_tile, in_depth[:, None] & in_columns[None, :], other=0.0)
            total = tl.dot(left, right, total)
            a, b = a + a_step, b + b_step

    if row_factors is not None:
        total *= tl.load(row_factors + row, in_rows & (group < groups), other=0.0)[:, None]
    if group_factors is not None:
        total *= tl.load(group_factors + group, group < groups, other=0.0)
    if bias is not None:
        total += tl.load(bias + group * columns + column, in_columns & (group < groups), other=0.0)[None, :]
    out += group * out_group + row[:, None] * out_row + column[None, :] * out_column
    tl.store(out, total.to(out.dtype.element_ty), in_rows[:, None] & in_columns[None, :])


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
        *(a, a.stride(1) * _BF16_STEP.value, *a.stride()),
        *(b, b_group, b.stride(-1) * _BF16_STEP.value, *b.stride()[-2:]),
        *(None, 0, 0, None, 0, 0, 0),
        *factors,
    )


def _launch(
    operands: tuple[object, ...],
    depth: int,
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    b_height: int = 0,
) -> None:
    by_depth = out.dim() == 3
    rows, columns = out.shape[-2:]
    config = tiles.portable_tiles(capability(out.device))
    row_tiles = blocks.groups * ceil_div(rows, BLOCK.value) if by_depth else blocks.capacity
    arguments = (
        *operands,
        None if bias is None else bias.contiguous(),
        *(out, out.stride(0) if by_depth else 0, *out.stride()[-2:]),
        *(blocks.table, blocks.groups, rows if by_depth else 0, columns, depth),
    )
    programs = row_tiles * ceil_div(columns, config.width)
    constants = (b_height, config.width, config.band, by_depth)
    launch(out.device, Launch(portable_gemm, programs, arguments, constants, config.warps, config.stages))
