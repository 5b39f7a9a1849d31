"""The blockwise cast in Gluon."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant import staging
from narrowgauge.quant.blockwise import portable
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
from narrowgauge.quant.stacks import has_aligned_rows

# Few enough registers for four programs, and so four tiles, on each SM.
_WARPS, _REGISTERS = 8, 64


@gluon.jit
def _read_half(
    tile: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    RULE: gl.constexpr,
    VIA: gl.constexpr,
) -> gl.tensor:
    values = staging.read_half(tile, HALF, TRANSPOSED, VIA)
    return elements.inf_to_nan(values) if RULE == "mxfp8" else values


@gluon.jit
def _larger_number(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b)


@gluon.jit
def _row_amax(values: gl.tensor, RULE: gl.constexpr) -> gl.tensor:
    return gl.reduce(gl.abs(values), 1, _larger_number if RULE == "mxfp8" else staging.larger)


@gluon.jit
def _tile_amax(top: gl.tensor, bottom: gl.tensor, RULE: gl.constexpr) -> gl.tensor:
    if RULE == "mxfp8":
        amax = gl.reduce(_larger_number(top, bottom), 0, _larger_number)
    else:
        amax = gl.reduce(staging.larger(top, bottom), 0, staging.larger)
    return amax


@gluon.jit
def _cast_half(
    values: gl.tensor, amax: gl.tensor, target: Target, span: Span, HALF: gl.constexpr, RULE: gl.constexpr
) -> None:
    """`amax` is each row's or the whole tile's, as the target needs."""
    row = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))
    scale, factor = choose_scale(amax, RULE)
    if target.HEIGHT == 1:
        gl.store(target.scale + line_index(target, span, row, 1), scale, row < span.count)
        factor = factor[:, None]
    elif HALF == 0:
        gl.store(target.scale + line_index(target, span, 0, BLOCK), scale)
    lines = target.data + line_index(target, span, row[:, None], 1) * BLOCK
    element = gl.arange(0, BLOCK, gl.SliceLayout(0, values.type.layout))
    codes = elements.encode(apply_factor(values, factor, RULE), "e4m3", True).to(gl.float8e4nv, bitcast=True)
    gl.store(lines + element[None, :], codes, row[:, None] < span.count)


@gluon.jit
def cast_staged(
    tile: gl.shared_memory_descriptor,
    tile_amax: gl.tensor,
    target: Target,
    span: Span,
    TRANSPOSED: gl.constexpr,
    RULE: gl.constexpr,
    VIA: gl.constexpr,
) -> gl.tensor:
    """Cast in one orientation. Returns the tile's amax, which the other one need not find again."""
    if target.HEIGHT == 1:
        top = _read_half(tile, 0, TRANSPOSED, RULE, VIA)
        top_amax = _row_amax(top, RULE)
        _cast_half(top, top_amax, target, span, 0, RULE)
        bottom = _read_half(tile, 1, TRANSPOSED, RULE, VIA)
        bottom_amax = _row_amax(bottom, RULE)
        _cast_half(bottom, bottom_amax, target, span, 1, RULE)
        amax = _tile_amax(top_amax, bottom_amax, RULE)
    else:
        if tile_amax is None:
            top_amax = _row_amax(_read_half(tile, 0, False, RULE, VIA), RULE)
            amax = _tile_amax(top_amax, _row_amax(_read_half(tile, 1, False, RULE, VIA), RULE), RULE)
        else:
            amax = tile_amax
        for half in gl.static_range(2):
            _cast_half(_read_half(tile, half, TRANSPOSED, RULE, VIA), amax, target, span, half, RULE)
    return amax


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def hopper_fp8_cast(
    x: gl.tensor,
    matrix_stride: gl.int64,
    row_stride: gl.tensor,
    column_stride: gl.tensor,
    gather: gl.tensor,
    rows: gl.tensor,
    row_scales: gl.tensor,
    columns: gl.tensor,
    column_scales: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    matrices: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    ROW_HEIGHT: gl.constexpr,
    COLUMN_HEIGHT: gl.constexpr,
    PANEL_MAJOR: gl.constexpr,
    RULE: gl.constexpr,
    VIA: gl.constexpr,
) -> None:
    row_span, column_span, readable = locate(
        table, groups, matrices, height, width, row_tiles, gather is not None
    )
    # No GEMM reads a block without rows, and a gathered cast is never saved.
    if gather is not None and row_span.count == 0:
        return
    if gather is None:
        corner = x + row_span.matrix * matrix_stride + row_span.first * row_stride
        tile = staging.request(corner, row_stride, readable, column_span.first, width)
    else:
        tile = staging.request(x, row_stride, readable, column_span.first, width, gather + row_span.first)
    staging.wait()
    amax = (
        None
        if rows is None
        else cast_staged(
            tile, None, Target(rows, row_scales, ROW_HEIGHT, PANEL_MAJOR), row_span, False, RULE, VIA
        )
    )
    if columns is not None:
        cast_staged(
            tile,
            amax,
            Target(columns, column_scales, COLUMN_HEIGHT, PANEL_MAJOR),
            column_span,
            True,
            RULE,
            VIA,
        )


@gluon.jit(do_not_specialize=["groups", "height", "row_tiles"])
def hopper_fp8_recast(
    codes: gl.tensor,
    scales: gl.tensor,
    columns: gl.tensor,
    column_scales: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    COLUMN_HEIGHT: gl.constexpr,
    RULE: gl.constexpr,
) -> None:
    row_span, column_span, readable = locate(table, groups, groups * 0 + 1, height, width, row_tiles)
    if row_span.count > 0:
        layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0])
        row = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
        element = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
        tile = staging.hold(decode_lines(codes, scales, row_span, readable, row, element))
        cast_staged(
            tile,
            None,
            Target(columns, column_scales, COLUMN_HEIGHT, True),
            column_span,
            True,
            RULE,
            gl.bfloat16,
        )


def recast_fp8(rows: Operand, columns: Operand, blocks: RowBlocks, rule: str) -> None:
    launch_recast(hopper_fp8_recast, rows, columns, blocks, rule, _WARPS, _REGISTERS)


def cast_fp8(
    x: torch.Tensor,
    rows: Operand | None,
    columns: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
) -> None:
    if has_aligned_rows(x):
        launch_cast(hopper_fp8_cast, x, rows, columns, blocks, rule, via, gather, _WARPS, _REGISTERS)
    else:
        portable.cast_fp8(x, rows, columns, blocks, rule, via, gather)
