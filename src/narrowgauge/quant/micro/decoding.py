"""The inverse of the cast: elements times their block scales, as bfloat16, for tensor cores without MX."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.operand import Operand
from narrowgauge.quant.micro.spans import colwise_span, data_at, is_valid, rowwise_span, scales_at
from narrowgauge.quant.micro.strips import UNSPECIALIZED, WARP, Grid, locate, plan_grid
from narrowgauge.runtime.launch import Launch, launch

_LINES, _WARPS = 128, 8


@triton.jit(do_not_specialize=UNSPECIALIZED)
def decode_micro_tiles(
    data: tl.tensor,
    scales: tl.tensor,
    decode_scale: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    offs: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strips: tl.tensor,
    column_blocks: tl.tensor,
    ELEMENT: tl.constexpr,
    LENGTH: tl.constexpr,
    NATIVE: tl.constexpr,
    SWIZZLED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    grid = Grid(offs, groups, height, width, strips)
    lane = tl.arange(0, BLOCK)
    strip, column_tile = locate(tl.program_id(0), grid, tl.arange(0, WARP), LENGTH)
    if row_scales is not None:
        value = tl.load(decode_scale + strip.group, strip.group < groups, other=1.0)
        tl.store(row_scales + strip.first + lane, value, (lane < strip.count) & (column_tile == 0))
    out += (strip.matrix.to(tl.int64) * height + strip.first) * width
    byte = tl.arange(0, BLOCK // 2 if ELEMENT == "e2m1" else BLOCK)[None, :]
    block = tl.arange(0, BLOCK // LENGTH)[None, :]
    if TRANSPOSED:
        span = colwise_span(grid, strip, column_tile, column_blocks, LENGTH)
    else:
        span = rowwise_span(grid, strip, column_tile, LENGTH)
    for first in tl.static_range(0, BLOCK, LINES):
        line = first + tl.arange(0, LINES)[:, None]
        pointers, mask = data_at(data, span, line, byte, LENGTH)
        values = elements.decode(tl.load(pointers, mask, other=0), ELEMENT, NATIVE)
        codes = tl.load(
            scales_at(scales, span, line, block, SWIZZLED)[0], is_valid(span, line, block), other=0
        )
        scale = elements.decode_e8m0(codes) if LENGTH == 32 else elements.decode(codes, "e4m3", NATIVE)
        values = tl.reshape(values, (LINES, BLOCK // LENGTH, LENGTH)) * scale[:, :, None]
        row, column = (lane[None, :], line) if TRANSPOSED else (line, lane[None, :])
        column = column_tile.to(tl.int64) * BLOCK + column
        mask = (row < strip.count) & (column < width)
        tl.store(
            out + row.to(tl.int64) * width + column,
            tl.reshape(values, (LINES, BLOCK)).to(tl.bfloat16),
            mask,
        )


def decode(
    cast: Operand, dim: int, offs: torch.Tensor | None, out: torch.Tensor, row_scales: torch.Tensor | None
) -> None:
    spec = FORMATS[cast.format]
    programs, grid = plan_grid(out, offs, out.shape[-2])
    decode_scale = None if row_scales is None else cast.decode_scale
    arguments = (cast.data, cast.scale, decode_scale, out, row_scales, *grid, cast.line_blocks)
    native = elements.reads_fp8(out.device)
    constants = (spec.element.name, spec.length, native, cast.swizzled, dim == -2, _LINES)
    launch(out.device, Launch(decode_micro_tiles, programs, arguments, constants, _WARPS))
