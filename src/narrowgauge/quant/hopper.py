"""The FP8 cast in Gluon. A tile waits in shared memory, not in registers, so that many are in flight at once.

It is read from there once for each orientation; `ldmatrix` does the transposing.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.panels import Panels
from narrowgauge.quant import portable
from narrowgauge.quant.rules import apply_factor, choose_scale
from narrowgauge.quant.tiling import UNSPECIALIZED, Span, Target, launch_cast, line_index, locate, stacking

# Few enough registers for four programs, and so four tiles, on each SM.
_WARPS, _REGISTERS = 8, 64


# Swizzled by row bits 4 and 5, which are what differs between the rows of one transposing load.
_SHARED = gl.constexpr(gl.SwizzledSharedLayout(vec=16, per_phase=16, max_phase=4, order=[1, 0]))


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _read_half(
    tile: gl.shared_memory_descriptor, HALF: gl.constexpr, TRANSPOSED: gl.constexpr, VIA: gl.constexpr
) -> gl.tensor:
    """64 rows, with four threads to a row and 16 neighbours, one store's worth, in each thread."""
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    if TRANSPOSED:
        half = tile.slice(HALF * 64, 64, dim=1).permute((1, 0)).load(layout)
    else:
        half = tile.slice(HALF * 64, 64).load(layout)
    return half.to(VIA).to(gl.float32)


@gluon.jit
def _row_amax(values: gl.tensor) -> gl.tensor:
    return gl.reduce(gl.abs(values), 1, _larger)


@gluon.jit
def _tile_amax(tile: gl.shared_memory_descriptor, VIA: gl.constexpr) -> gl.tensor:
    top, bottom = _row_amax(_read_half(tile, 0, False, VIA)), _row_amax(_read_half(tile, 1, False, VIA))
    return gl.reduce(_larger(top, bottom), 0, _larger)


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
    codes = apply_factor(values, factor, RULE).to(gl.float8e4nv)
    gl.store(lines + element[None, :], codes, row[:, None] < span.count)


@gluon.jit
def _cast(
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
        top = _read_half(tile, 0, TRANSPOSED, VIA)
        top_amax = _row_amax(top)
        _cast_half(top, top_amax, target, span, 0, RULE)
        bottom = _read_half(tile, 1, TRANSPOSED, VIA)
        bottom_amax = _row_amax(bottom)
        _cast_half(bottom, bottom_amax, target, span, 1, RULE)
        amax = gl.reduce(_larger(top_amax, bottom_amax), 0, _larger)
    else:
        amax = _tile_amax(tile, VIA) if tile_amax is None else tile_amax
        for half in gl.static_range(2):
            _cast_half(_read_half(tile, half, TRANSPOSED, VIA), amax, target, span, half, RULE)
    return amax


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def hopper_fp8_cast(
    x: gl.tensor,
    matrix_stride: gl.int64,
    row_stride: gl.tensor,
    column_stride: gl.tensor,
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
    VECTOR: gl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [2, 16], [gl.num_warps(), 1], [1, 0])
    row_span, column_span, readable = locate(table, groups, matrices, height, width, row_tiles)
    row = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
    column = column_span.first + gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
    tile = gl.allocate_shared_memory(x.dtype.element_ty, [BLOCK, BLOCK], _SHARED)
    x += row_span.matrix * matrix_stride + (row_span.first + row) * row_stride + column * column_stride
    async_copy.async_copy_global_to_shared(tile, x, (row < readable) & (column < width))
    async_copy.commit_group()
    async_copy.wait_group(0)

    amax = (
        None
        if rows is None
        else _cast(tile, None, Target(rows, row_scales, ROW_HEIGHT, PANEL_MAJOR), row_span, False, RULE, VIA)
    )
    if columns is not None:
        _cast(
            tile,
            amax,
            Target(columns, column_scales, COLUMN_HEIGHT, PANEL_MAJOR),
            column_span,
            True,
            RULE,
            VIA,
        )


def cast_fp8(
    x: torch.Tensor,
    rows: Panels | None,
    columns: Panels | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
) -> None:
    if _has_aligned_rows(x):
        launch_cast(hopper_fp8_cast, x, rows, columns, blocks, rule, via, _WARPS, _REGISTERS)
    else:
        portable.cast_fp8(x, rows, columns, blocks, rule, via)


def _has_aligned_rows(x: torch.Tensor) -> bool:
    """Whether the compiler will know that 16-byte copies are safe. It only learns of multiples of 16."""
    row_stride, column_stride = x.stride()[-2:]
    return column_stride == 1 and (x.data_ptr() | x.shape[-1] | row_stride | stacking(x)[1]) % 16 == 0
