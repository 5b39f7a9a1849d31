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
    decode_tile,
    is_idle,
    launch_cast,
    launch_recast,
    locate,
    row_index,
    with_rows,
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
    UNMERGED: gl.constexpr = False,
) -> gl.tensor:
    values = staging.read_half(tile, HALF, TRANSPOSED, VIA, UNMERGED)
    return elements.inf_to_nan(values) if RULE == "mxfp8" else values


@gluon.jit
def _max_ignoring_nan(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b)


@gluon.jit
def row_amax(values: gl.tensor, RULE: gl.constexpr) -> gl.tensor:
    return gl.reduce(gl.abs(values), 1, _max_ignoring_nan if RULE == "mxfp8" else staging.max_with_nan)


@gluon.jit
def _tile_amax(top: gl.tensor, bottom: gl.tensor, RULE: gl.constexpr) -> gl.tensor:
    if RULE == "mxfp8":
        amax = gl.reduce(_max_ignoring_nan(top, bottom), 0, _max_ignoring_nan)
    else:
        amax = gl.reduce(staging.max_with_nan(top, bottom), 0, staging.max_with_nan)
    return amax


@gluon.jit
def _cast_half(
    values: gl.tensor, amax: gl.tensor, target: Target, span: Span, HALF: gl.constexpr, RULE: gl.constexpr
) -> None:
    """`amax` is each row's or the whole tile's, as the target needs."""
    row = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))
    scale, factor = choose_scale(amax, RULE)
    if target.HEIGHT == 1:
        gl.store(target.scale + row_index(target, span, row, 1), scale, row < span.count)
        factor = factor[:, None]
    elif HALF == 0:
        gl.store(target.scale + row_index(target, span, 0, BLOCK), scale)
    row_pointers = target.data + row_index(target, span, row[:, None], 1) * BLOCK
    element = gl.arange(0, BLOCK, gl.SliceLayout(0, values.type.layout))
    codes = elements.encode(apply_factor(values, factor, RULE), "e4m3", True).to(gl.float8e4nv, bitcast=True)
    gl.store(row_pointers + element[None, :], codes, row[:, None] < span.count)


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
        # These leave no registers for reading the next half early.
        CROWDED: gl.constexpr = tile.dtype == gl.float32 or RULE == "mxfp8"
        top = _read_half(tile, 0, TRANSPOSED, RULE, VIA)
        top_amax = row_amax(top, RULE)
        _cast_half(top, top_amax, target, span, 0, RULE)
        if CROWDED:
            staging.hold_back_reads()
        bottom = _read_half(tile, 1, TRANSPOSED, RULE, VIA)
        bottom_amax = row_amax(bottom, RULE)
        _cast_half(bottom, bottom_amax, target, span, 1, RULE)
        if CROWDED:
            staging.hold_back_reads()
        amax = _tile_amax(top_amax, bottom_amax, RULE)
    else:
        if tile_amax is None:
            top_amax = row_amax(_read_half(tile, 0, False, RULE, VIA), RULE)
            # The registers can keep only one half until it is cast.
            bottom = _read_half(tile, 1, False, RULE, VIA, UNMERGED=not TRANSPOSED)
            amax = _tile_amax(top_amax, row_amax(bottom, RULE), RULE)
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
    rowwise: gl.tensor,
    rowwise_scales: gl.tensor,
    rowwise_rows: gl.tensor,
    colwise: gl.tensor,
    colwise_scales: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    matrices: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    routed: gl.tensor,
    skips: gl.tensor,
    ROWWISE_HEIGHT: gl.constexpr,
    COLWISE_HEIGHT: gl.constexpr,
    K_BLOCK_MAJOR: gl.constexpr,
    RULE: gl.constexpr,
    VIA: gl.constexpr,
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
    if gather is None:
        base = x + rowwise_span.matrix * matrix_stride + rowwise_span.first * row_stride
        tile = staging.load_async(base, row_stride, valid_rows, colwise_span.first, width)
    else:
        tile = staging.load_async(
            x, row_stride, valid_rows, colwise_span.first, width, gather + rowwise_span.first
        )
    staging.wait()
    amax = (
        None
        if rowwise is None
        else cast_staged(
            tile,
            None,
            Target(rowwise, rowwise_scales, ROWWISE_HEIGHT, K_BLOCK_MAJOR),
            rowwise_span,
            False,
            RULE,
            VIA,
        )
    )
    if colwise is not None:
        cast_staged(
            tile,
            amax,
            Target(colwise, colwise_scales, COLWISE_HEIGHT, K_BLOCK_MAJOR),
            colwise_span,
            True,
            RULE,
            VIA,
        )


@gluon.jit(do_not_specialize=["groups", "height", "row_tiles"])
def hopper_fp8_recast(
    codes: gl.tensor,
    scales: gl.tensor,
    colwise: gl.tensor,
    colwise_scales: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    COLWISE_HEIGHT: gl.constexpr,
    RULE: gl.constexpr,
) -> None:
    rowwise_span, colwise_span, valid_rows = locate(table, groups, groups * 0 + 1, height, width, row_tiles)
    if rowwise_span.count > 0:
        layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0])
        row = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
        element = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
        tile = staging.from_registers(decode_tile(codes, scales, rowwise_span, valid_rows, row, element))
        cast_staged(
            tile,
            None,
            Target(colwise, colwise_scales, COLWISE_HEIGHT, True),
            colwise_span,
            True,
            RULE,
            gl.bfloat16,
        )


def recast_fp8(rowwise: Operand, colwise: Operand, blocks: RowBlocks, rule: str) -> None:
    launch_recast(hopper_fp8_recast, rowwise, colwise, blocks, rule, _WARPS, _REGISTERS)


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
    if has_aligned_rows(x):
        launch_cast(
            hopper_fp8_cast, x, rowwise, colwise, blocks, rule, via, gather, routed, _WARPS, _REGISTERS
        )
    else:
        portable.cast_fp8(x, rowwise, colwise, blocks, rule, via, gather, routed)
