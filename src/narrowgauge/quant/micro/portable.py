"""The microscaled cast in portable Triton."""

import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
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
from narrowgauge.quant.micro.rules import cast_blocks, uniform
from narrowgauge.quant.micro.spans import Span, colwise_span, data_at, is_valid
from narrowgauge.quant.micro.strips import WARP, Grid

__all__ = ["cast", "decode", "find_amax", "normalize_rows", "round_rows", "round_weights"]


@triton.jit
def _read(
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    pointers = x + row.to(tl.int64) * row_stride + column * column_stride
    return tl.load(pointers, (row < rows) & (column < width), other=0.0).to(CONFIG.via).to(tl.float32)


@triton.jit
def _cast_lines(
    blocks: tl.tensor,
    noise: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    span: Span,
    tile: Tile,
    CONFIG: tl.constexpr,
) -> None:
    amax = tl.max(elements.magnitude_bits(blocks), 2).to(tl.float32, bitcast=True)
    line, block = tl.arange(0, BLOCK)[:, None], tl.arange(0, blocks.shape[1])[None, :]
    tensor_scales, targets, wanted = scales_for(tile, scales, span, line, block, BLOCK, CONFIG)
    codes, scale_codes = cast_blocks(blocks, amax, tensor_scales, noise, CONFIG)
    tl.store(targets, tl.where(is_valid(span, line, block), scale_codes, 0), wanted)
    pointers, mask = data_at(data, span, line, tl.arange(0, codes.shape[1])[None, :], CONFIG.length)
    tl.store(pointers, codes, mask)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "seed"])
def portable_micro_cast(
    x: tl.tensor,
    matrix_stride: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rowwise: tl.tensor,
    rowwise_scales: tl.tensor,
    colwise: tl.tensor,
    colwise_scales: tl.tensor,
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
    seed: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    grid = Grid(offs, groups, height, width, strips)
    lane, word = tl.arange(0, BLOCK), tl.arange(0, BLOCK * 32 // CONFIG.length)
    ACROSS_GROUPS: tl.constexpr = offs is not None and colwise is None
    warp_lane = tl.arange(0, WARP)
    strip, column_tile = find_strip(grid, warp_lane, ACROSS_GROUPS, CONFIG)
    strip, cursor, row_span = resolve_groups(
        grid, strip, column_tile, rowwise_scales, warp_lane, word, ACROSS_GROUPS, CONFIG
    )
    tile = Tile(grid, given, given_stride, strip, cursor if ACROSS_GROUPS else None)
    write_group_results(tile, decode_scale, padded_ends, lane, CONFIG)
    x += strip.matrix * matrix_stride + strip.first * row_stride
    first_column = column_tile.to(tl.int64) * BLOCK
    PER_TILE: tl.constexpr = BLOCK // CONFIG.length
    if rowwise is not None:
        row, column = lane[:, None], first_column + lane[None, :]
        values = _read(x, row, column, row_stride, column_stride, strip.valid_rows, width, CONFIG)
        blocks = tl.reshape(values, (BLOCK, PER_TILE, CONFIG.length))
        noise = None
        if seed is not None:
            noise = uniform(seed, strip.matrix * tl.cast(height, tl.int64) + strip.first + row, column)
            noise = tl.reshape(noise, blocks.shape)
        _cast_lines(blocks, noise, rowwise, rowwise_scales, row_span, tile, CONFIG)
    if colwise is not None:
        # Read in this order, a block stays in few threads. After a mere transpose it would lie in all.
        row = (
            tl.arange(0, PER_TILE)[None, :, None] * CONFIG.length + tl.arange(0, CONFIG.length)[None, None, :]
        )
        column = first_column + lane[:, None, None]
        values = _read(x, row, column, row_stride, column_stride, strip.valid_rows, width, CONFIG)
        span = colwise_span(grid, strip, column_tile, column_blocks, CONFIG.length)
        noise = None
        if seed is not None:
            noise = uniform(seed, strip.matrix * tl.cast(width, tl.int64) + column, strip.first + row)
        _cast_lines(values, noise, colwise, colwise_scales, span, tile, CONFIG)


def cast(job: Job) -> None:
    launch_cast(portable_micro_cast, job, warps=8, own=(job.seed,))
