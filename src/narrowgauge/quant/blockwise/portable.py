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
    decode_tile,
    is_idle,
    launch_cast,
    launch_recast,
    locate,
    row_index,
    with_rows,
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
        tl.store(target.scale + row_index(target, span, row, 1), scale, row < span.count)
    else:
        scale, factor = choose_scale(tl.max(amax, 0).to(tl.float32, bitcast=True), RULE)
        tl.store(target.scale + row_index(target, span, 0, BLOCK), scale)
    row_pointers = target.data + row_index(target, span, row, 1) * BLOCK
    STORED: tl.constexpr = target.data.dtype.element_ty
    codes = elements.encode(apply_factor(tile, factor, RULE), "e4m3", STORED.is_fp8())
    tl.store(row_pointers + tl.arange(0, BLOCK)[None, :], codes.to(STORED, bitcast=True), row < span.count)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def portable_fp8_cast(
    x: tl.tensor,
    matrix_stride: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    gather: tl.tensor,
    rowwise: tl.tensor,
    rowwise_scales: tl.tensor,
    rowwise_rows: tl.tensor,
    colwise: tl.tensor,
    colwise_scales: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    matrices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    routed: tl.tensor,
    skips: tl.tensor,
    ROWWISE_HEIGHT: tl.constexpr,
    COLWISE_HEIGHT: tl.constexpr,
    K_BLOCK_MAJOR: tl.constexpr,
    RULE: tl.constexpr,
    VIA: tl.constexpr,
) -> None:
    rowwise_span, colwise_span, valid_rows = locate(
        table, groups, matrices, height, width, row_tiles, gather is not None
    )
    rowwise_span = with_rows(rowwise_span, rowwise_rows)
    # No GEMM reads a block without rows, and a gathered cast is never saved.
    if gather is not None and rowwise_span.count == 0:
        return
    if routed is not None and is_idle(routed, skips, rowwise_span.matrix):
        return
    row, column = tl.arange(0, BLOCK)[:, None], colwise_span.first + tl.arange(0, BLOCK)[None, :]
    source = rowwise_span.first + row
    if gather is not None:
        source = tl.load(gather + source, row < valid_rows, other=0)
    x += rowwise_span.matrix * matrix_stride + source * row_stride + column * column_stride
    tile = tl.load(x, (row < valid_rows) & (column < width), other=0.0).to(VIA).to(tl.float32)
    if rowwise is not None:
        cast_rows(tile, Target(rowwise, rowwise_scales, ROWWISE_HEIGHT, K_BLOCK_MAJOR), rowwise_span, RULE)
    if colwise is not None:
        cast_rows(
            tl.trans(tile), Target(colwise, colwise_scales, COLWISE_HEIGHT, K_BLOCK_MAJOR), colwise_span, RULE
        )


@triton.jit(do_not_specialize=["groups", "height", "row_tiles"])
def portable_fp8_recast(
    codes: tl.tensor,
    scales: tl.tensor,
    colwise: tl.tensor,
    colwise_scales: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    COLWISE_HEIGHT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    rowwise_span, colwise_span, valid_rows = locate(table, groups, groups * 0 + 1, height, width, row_tiles)
    if rowwise_span.count > 0:
        index = tl.arange(0, BLOCK)
        tile = decode_tile(codes, scales, rowwise_span, valid_rows, index[:, None], index[None, :])
        cast_rows(
            tl.trans(tile).to(tl.float32),
            Target(colwise, colwise_scales, COLWISE_HEIGHT, True),
            colwise_span,
            RULE,
        )


def recast_fp8(rowwise: Operand, colwise: Operand, blocks: RowBlocks, rule: str) -> None:
    launch_recast(portable_fp8_recast, rowwise, colwise, blocks, rule, warps=8)


def cast_fp8(
    x: torch.Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
    routed: RowBlocks | None,
) -> None:
    launch_cast(portable_fp8_cast, x, rowwise, colwise, blocks, rule, via, gather, routed, warps=8)
