"""The microscaled cast in Gluon. A thread holds a whole NVFP4 block, or half of an MX one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant import staging
from narrowgauge.quant.micro import portable
from narrowgauge.quant.micro.amax import find_amax
from narrowgauge.quant.micro.cast import Job
from narrowgauge.quant.micro.decoding import decode
from narrowgauge.quant.micro.launching import UNSPECIALIZED, launch_cast, prepare
from narrowgauge.quant.micro.rules import TensorScales, cast_blocks
from narrowgauge.quant.micro.spans import Span, along_columns, along_rows, data_at, is_live, scales_at
from narrowgauge.quant.micro.strips import Grid, locate
from narrowgauge.quant.stacks import has_aligned_rows

__all__ = ["cast", "decode", "find_amax"]

_WARPS, _REGISTERS = 8, 64


@gluon.jit
def _indices(values: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = values.type.layout
    line = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))
    return line[:, None], gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _cast_lines(
    tile: gl.shared_memory_descriptor,
    data: gl.tensor,
    scales: gl.tensor,
    span: Span,
    tensor_scales: TensorScales,
    METHOD: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> None:
    PER_TILE: gl.constexpr = BLOCK // METHOD.length
    for half in gl.static_range(2):
        if half * 64 < span.lines:
            blocks = staging.read_half(tile, half, TRANSPOSED, METHOD.via).reshape(
                [64, PER_TILE, METHOD.length]
            )
            amax = gl.reduce(gl.abs(blocks), 2, staging.larger)
            codes, scale_codes = cast_blocks(blocks, amax, tensor_scales, METHOD)
            line, byte = _indices(codes, half)
            pointers, inside = data_at(data, span, line, byte, METHOD.length)
            gl.store(pointers, codes, inside)
            line, block = _indices(scale_codes, half)
            pointers, inside = scales_at(scales, span, line, block, METHOD.swizzled)
            gl.store(pointers, gl.where(is_live(span, line, block), scale_codes, 0), inside)
        elif METHOD.swizzled:
            layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [gl.num_warps(), 1], [1, 0])
            zeros = gl.zeros([64, PER_TILE], gl.uint8, layout)
            padding_line, padding_block = _indices(zeros, half)
            padding, in_buffer = scales_at(scales, span, padding_line, padding_block, METHOD.swizzled)
            gl.store(padding, zeros, in_buffer)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def hopper_micro_cast(
    x: gl.tensor,
    matrix_stride: gl.int64,
    row_stride: gl.tensor,
    column_stride: gl.tensor,
    rows: gl.tensor,
    row_scales: gl.tensor,
    columns: gl.tensor,
    column_scales: gl.tensor,
    given: gl.tensor,
    given_stride: gl.tensor,
    decode_scale: gl.tensor,
    padded_ends: gl.tensor,
    offs: gl.tensor,
    groups: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    strips: gl.tensor,
    column_blocks: gl.tensor,
    METHOD: gl.constexpr,
) -> None:
    grid = Grid(offs, groups, height, width, strips)
    # Each warp looks at all the groups, so that none waits for another.
    lane = gl.arange(0, BLOCK, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    strip, column_tile = locate(gl.program_id(0), grid, lane, METHOD.length)
    scales = prepare(given, given_stride, decode_scale, padded_ends, grid, strip, lane, METHOD)
    corner = x + strip.matrix * matrix_stride + strip.first * row_stride
    tile = staging.stage(corner, row_stride, strip.live, column_tile.to(gl.int64) * BLOCK, width)
    if rows is not None:
        span = along_rows(grid, strip, column_tile, METHOD.length)
        _cast_lines(tile, rows, row_scales, span, scales, METHOD, False)
    if columns is not None:
        span = along_columns(grid, strip, column_tile, column_blocks, METHOD.length)
        _cast_lines(tile, columns, column_scales, span, scales, METHOD, True)


def cast(job: Job) -> None:
    if has_aligned_rows(job.x):
        launch_cast(hopper_micro_cast, job, _WARPS, _REGISTERS)
    else:
        portable.cast(job)
