"""The FP8 cast in portable Triton."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.blockwise.rules import apply_factor, choose_scale
from narrowgauge.quant.blockwise.tiling import (
    UNSPECIALIZED,
    Span,
    Target,
    decode_lines,
    launch_cast,
    launch_recast,
    line_index,
    locate,
)


@triton.jit
def measure_rows(tile: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values to round, and the bits of each row's amax."""
    if RULE == "mxfp8":
        amax = tl.max(elements.finite_magnitude_bits(tile), 1)
        tile = elements.inf_to_nan(tile)
    else:
        amax = tl.max(elements.magnitude_bits(tile), 1)
    return tile, amax


@triton.jit
def cast_rows(tile: tl.tensor, target: Target, span: Span, RULE: tl.constexpr) -> None:
    row = tl.arange(0, tile.shape[0])[:, None]
    tile, amax = measure_rows(tile, RULE)
    if target.HEIGHT == 1:
        scale, factor = choose_scale(amax.to(tl.float32, bitcast=True)[:, None], RULE)
        tl.store(target.scale + line_index(target, span, row, 1), scale, row < span.count)
    else:
        scale, factor = choose_scale(tl.max(amax, 0).to(tl.float32, bitcast=True), RULE)
        tl.store(target.scale + line_index(target, span, 0, BLOCK), scale)
    lines = target.data + line_index(target, span, row, 1) * BLOCK
    STORED: tl.constexpr = target.data.dtype.element_ty
    codes = elements.encode(apply_factor(tile, factor, RULE), "e4m3", STORED.is_fp8())
    tl.store(lines + tl.arange(0, BLOCK)[None, :], codes.to(STORED, bitcast=True), row < span.count)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def portable_fp8_cast(
    x: tl.tensor,
    matrix_stride: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    gather: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    matrices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    ROW_HEIGHT: tl.constexpr,
    COLUMN_HEIGHT: tl.constexpr,
    PANEL_MAJOR: tl.constexpr,
    RULE: tl.constexpr,
    VIA: tl.constexpr,
) -> None:
    row_span, column_span, readable = locate(
        table, groups, matrices, height, width, row_tiles, gather is not None
    )
    # No GEMM reads a block without rows, and a gathered cast is never saved.
    if gather is not None and row_span.count == 0:
        return
    row, column = tl.arange(0, BLOCK)[:, None], column_span.first + tl.arange(0, BLOCK)[None, :]
    source = row_span.first + row
    if gather is not None:
        source = tl.load(gather + source, row < readable, other=0)
    x += row_span.matrix * matrix_stride + source * row_stride + column * column_stride
    tile = tl.load(x, (row < readable) & (column < width), other=0.0).to(VIA).to(tl.float32)
    if rows is not None:
        cast_rows(tile, Target(rows, row_scales, ROW_HEIGHT, PANEL_MAJOR), row_span, RULE)
    if columns is not None:
        cast_rows(
            tl.trans(tile), Target(columns, column_scales, COLUMN_HEIGHT, PANEL_MAJOR), column_span, RULE
        )


@triton.jit(do_not_specialize=["groups", "height", "row_tiles"])
def portable_fp8_recast(
    codes: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    COLUMN_HEIGHT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    row_span, column_span, readable = locate(table, groups, groups * 0 + 1, height, width, row_tiles)
    if row_span.count > 0:
        index = tl.arange(0, BLOCK)
        tile = decode_lines(codes, scales, row_span, readable, index[:, None], index[None, :])
        cast_rows(
            tl.trans(tile).to(tl.float32),
            Target(columns, column_scales, COLUMN_HEIGHT, True),
            column_span,
            RULE,
        )


def recast_fp8(rows: Operand, columns: Operand, blocks: RowBlocks, rule: str) -> None:
    launch_recast(portable_fp8_recast, rows, columns, blocks, rule, warps=8)


def cast_fp8(
    x: torch.Tensor,
    rows: Operand | None,
    columns: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
) -> None:
    launch_cast(portable_fp8_cast, x, rows, columns, blocks, rule, via, gather, warps=8)
