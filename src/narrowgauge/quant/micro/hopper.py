"""The microscaled cast in Gluon. A thread holds a whole NVFP4 block, or half of an MX one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant import staging
from narrowgauge.quant.micro import portable
from narrowgauge.quant.micro.amax import find_amax, normalize_rows
from narrowgauge.quant.micro.cast import Job
from narrowgauge.quant.micro.common import (
    UNSPECIALIZED,
    Tile,
    find_strip,
    launch_cast,
    resolve_groups,
    scales_for,
    write_group_results,
)
from narrowgauge.quant.micro.decoding import decode
from narrowgauge.quant.micro.rounded import round_rows, round_weights
from narrowgauge.quant.micro.rules import cast_blocks
from narrowgauge.quant.micro.spans import Span, colwise_span, data_at, is_valid, scales_at
from narrowgauge.quant.micro.strips import Grid
from narrowgauge.quant.stacks import has_aligned_rows

__all__ = ["cast", "decode", "find_amax", "normalize_rows", "round_rows", "round_weights"]

_WARPS, _REGISTERS = 4, 128


@gluon.jit
def _indices(values: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = values.type.layout
    line = HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))
    return line[:, None], gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _cast_lines(
    staged: gl.shared_memory_descriptor,
    data: gl.tensor,
    scales: gl.tensor,
    span: Span,
    tile: Tile,
    CONFIG: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> None:
    PER_TILE: gl.constexpr = BLOCK // CONFIG.length
    for half in gl.static_range(2):
        if half * 64 < span.lines:
            blocks = staging.read_half(staged, half, TRANSPOSED, CONFIG.via).reshape(
                [64, PER_TILE, CONFIG.length]
            )
            amax = gl.reduce(gl.abs(blocks), 2, staging.max_with_nan)
            line, block = _indices(amax, half)
            tensor_scales, targets, wanted = scales_for(
                tile, scales, span, line, block, half * 64 + 64, CONFIG
            )
            codes, scale_codes = cast_blocks(blocks, amax, tensor_scales, None, CONFIG)
            gl.store(targets, gl.where(is_valid(span, line, block), scale_codes, 0), wanted)
            line, byte = _indices(codes, half)
            pointers, mask = data_at(data, span, line, byte, CONFIG.length)
            gl.store(pointers, codes, mask)
        elif CONFIG.swizzled and tile.cursor is None:
            layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [gl.num_warps(), 1], [1, 0])
            zeros = gl.zeros([64, PER_TILE], gl.uint8, layout)
            padding_line, padding_block = _indices(zeros, half)
            padding, in_buffer = scales_at(scales, span, padding_line, padding_block, CONFIG.swizzled)
            gl.store(padding, zeros, in_buffer)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def hopper_micro_cast(
    x: gl.tensor,
    matrix_stride: gl.int64,
    row_stride: gl.tensor,
    column_stride: gl.tensor,
    rowwise: gl.tensor,
    rowwise_scales: gl.tensor,
    colwise: gl.tensor,
    colwise_scales: gl.tensor,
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
    CONFIG: gl.constexpr,
) -> None:
    grid = Grid(offs, groups, height, width, strips)
    # Each warp looks at all the groups, so that none waits for another.
    lane = gl.arange(0, BLOCK, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    word = gl.arange(0, BLOCK * 32 // CONFIG.length, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    ACROSS_GROUPS: gl.constexpr = offs is not None and colwise is None
    whole, column_tile = find_strip(grid, lane, ACROSS_GROUPS, CONFIG)
    base = x + whole.matrix * matrix_stride + whole.first * row_stride
    first_column = column_tile.to(gl.int64) * BLOCK
    # The groups are resolved while the load is in flight, so a tile that overlaps the tail is reloaded.
    staged = staging.load_async(base, row_stride, whole.valid_rows, first_column, width)
    strip, cursor, row_span = resolve_groups(
        grid, whole, column_tile, rowwise_scales, lane, word, ACROSS_GROUPS, CONFIG
    )
    tile = Tile(grid, given, given_stride, strip, cursor if ACROSS_GROUPS else None)
    write_group_results(tile, decode_scale, padded_ends, lane, CONFIG)
    staging.wait()
    if ACROSS_GROUPS and strip.valid_rows < whole.valid_rows:
        staging.reload_async(staged, base, row_stride, strip.valid_rows, first_column, width)
        staging.wait()
    if rowwise is not None:
        _cast_lines(staged, rowwise, rowwise_scales, row_span, tile, CONFIG, False)
    if colwise is not None:
        span = colwise_span(grid, strip, column_tile, column_blocks, CONFIG.length)
        _cast_lines(staged, colwise, colwise_scales, span, tile, CONFIG, True)


def cast(job: Job) -> None:
    if has_aligned_rows(job.x) and job.seed is None:
        launch_cast(hopper_micro_cast, job, _WARPS, _REGISTERS)
    else:
        portable.cast(job)
