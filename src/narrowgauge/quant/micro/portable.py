"""The microscaled cast in portable Triton."""

import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant.micro.amax import find_amax
from narrowgauge.quant.micro.cast import Job
from narrowgauge.quant.micro.decoding import decode
from narrowgauge.quant.micro.launching import UNSPECIALIZED, launch_cast, prepare
from narrowgauge.quant.micro.rules import TensorScales, cast_blocks
from narrowgauge.quant.micro.spans import Span, along_columns, along_rows, data_at, is_live, scales_at
from narrowgauge.quant.micro.strips import WARP, Grid, locate

__all__ = ["cast", "decode", "find_amax"]


@triton.jit
def _cast_lines(
    tile: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    span: Span,
    tensor_scales: TensorScales,
    METHOD: tl.constexpr,
) -> None:
    blocks = tl.reshape(tile, (BLOCK, BLOCK // METHOD.length, METHOD.length))
    amax = tl.max(elements.magnitude_bits(blocks), 2).to(tl.float32, bitcast=True)
    codes, scale_codes = cast_blocks(blocks, amax, tensor_scales, METHOD)
    line, block = tl.arange(0, BLOCK)[:, None], tl.arange(0, blocks.shape[1])[None, :]
    pointers, inside = data_at(data, span, line, tl.arange(0, codes.shape[1])[None, :], METHOD.length)
    tl.store(pointers, codes, inside)
    pointers, inside = scales_at(scales, span, line, block, METHOD.swizzled)
    tl.store(pointers, tl.where(is_live(span, line, block), scale_codes, 0), inside)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def portable_micro_cast(
    x: tl.tensor,
    matrix_stride: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    given: tl.tensor,
    given_stride: tl.tensor,
    decode_scale: tl.tensor,
    padded_ends: tl.tensor,
    offs: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strips: tl.tensor,
    column_blocks: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    grid = Grid(offs, groups, height, width, strips)
    lane = tl.arange(0, BLOCK)
    strip, column_tile = locate(tl.program_id(0), grid, tl.arange(0, WARP), METHOD.length)
    scales = prepare(given, given_stride, decode_scale, padded_ends, grid, strip, lane, METHOD)
    x += strip.matrix * matrix_stride + (strip.first + lane[:, None]) * row_stride
    column = column_tile.to(tl.int64) * BLOCK + lane[None, :]
    inside = (lane[:, None] < strip.live) & (column < width)
    tile = tl.load(x + column * column_stride, inside, other=0.0).to(METHOD.via).to(tl.float32)
    if rows is not None:
        span = along_rows(grid, strip, column_tile, METHOD.length)
        _cast_lines(tile, rows, row_scales, span, scales, METHOD)
    if columns is not None:
        span = along_columns(grid, strip, column_tile, column_blocks, METHOD.length)
        _cast_lines(tl.trans(tile), columns, column_scales, span, scales, METHOD)


def cast(job: Job) -> None:
    launch_cast(portable_micro_cast, job, warps=8)
