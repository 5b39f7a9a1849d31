"""What the portable and the Gluon cast share: their arguments, and all that depends on groups."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant.micro import strips
from narrowgauge.quant.micro.cast import Job
from narrowgauge.quant.micro.rules import CastConfig, TensorScales, tensor_scales
from narrowgauge.quant.micro.spans import Span, rowwise_span, scales_at
from narrowgauge.quant.micro.strips import (
    Cursor,
    Grid,
    Strip,
    ceil_div_by,
    locate,
    place_rows,
    seek,
    with_valid_rows,
    write_padded_ends,
    zero_padding,
)
from narrowgauge.quant.stacks import stacking
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

UNSPECIALIZED = [*strips.UNSPECIALIZED, "given", "given_stride"]


class Tile(NamedTuple):
    """What a program casts."""

    grid: Grid
    given: tl.tensor
    given_stride: tl.tensor
    strip: Strip
    cursor: Cursor | None  # only if the strip runs across groups


def launch_cast(
    kernel: triton.KernelInterface,
    job: Job,
    warps: int,
    registers: int | None = None,
    own: tuple[object, ...] = (),
) -> None:
    """`own` are the arguments that only this kernel has."""
    x, rowwise, colwise, target = job.x, job.rowwise, job.colwise, job.target
    spec = FORMATS[target.format]
    column_blocks = 0 if colwise is None else colwise.line_blocks
    covered = max(x.shape[-2], column_blocks * spec.length)
    programs, grid = strips.plan_grid(x, job.offs, covered, across_groups=colwise is None)
    arguments = (
        *(x, stacking(x)[1], *x.stride()[-2:]),
        *((None, None) if rowwise is None else rowwise[:2]),
        *((None, None) if colwise is None else colwise[:2]),
        *((None, 0) if job.given is None else (job.given, job.given.stride(0))),
        *(target.decode_scale, job.padded_ends, *grid, column_blocks, *own),
    )
    native, via = elements.writes_fp8(x.device), TRITON_DTYPES[job.via]
    config = CastConfig(
        spec.element.name, spec.length, job.rule, job.given_as, native, target.swizzled, via, job.per_row
    )
    launch(x.device, Launch(kernel, programs, arguments, (config,), warps, registers=registers))


@triton.jit
def find_strip(
    grid: Grid, lane: tl.tensor, ACROSS_GROUPS: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[Strip, tl.tensor]:
    """Also the tile of columns."""
    own = Grid(None, 1, grid.height, grid.width, grid.strips) if ACROSS_GROUPS else grid
    return locate(tl.program_id(0), own, lane, CONFIG.length)


@triton.jit
def resolve_groups(
    grid: Grid,
    strip: Strip,
    column_tile: tl.tensor,
    rowwise_scales: tl.tensor,
    lane: tl.tensor,
    word: tl.tensor,
    ACROSS_GROUPS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[Strip, Cursor, Span]:
    """The strip without the tail, its first group and its rows. Across groups, this pads the scales too."""
    if ACROSS_GROUPS:
        cursor, tail = seek(grid, strip.index * BLOCK, lane)
        if CONFIG.swizzled:
            zero_padding(rowwise_scales, grid, cursor, tail, strip.index, column_tile, word, CONFIG.length)
        strip = with_valid_rows(strip, tl.minimum(tail.start - strip.index * BLOCK, strip.count))
        span = rowwise_span(
            Grid(None, 1, grid.height, grid.width, grid.strips), strip, column_tile, CONFIG.length
        )
    else:
        cursor = Cursor(strip.group, strip.first, strip.number)
        span = rowwise_span(grid, strip, column_tile, CONFIG.length)
    return strip, cursor, span


@triton.jit
def write_group_results(
    tile: Tile, decode_scale: tl.tensor, padded_ends: tl.tensor, lane: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if CONFIG.per_row:
        # Every tile of a strip stores the same.
        row = _row_number(tile, lane)
        given = tl.load(tile.given + row, lane < tile.strip.count, other=1)
        tl.store(decode_scale + row, tensor_scales(given, CONFIG).decode, lane < tile.strip.count)
    elif tl.program_id(0) == 0:
        if padded_ends is not None:
            write_padded_ends(padded_ends, tile.grid, lane, CONFIG.length if tile.cursor is None else 1)
        if tile.given is not None:
            for chunk in range(0, tile.grid.groups, lane.shape[0]):
                group = chunk + lane
                tl.store(
                    decode_scale + group, _scales_of(tile, group, CONFIG).decode, group < tile.grid.groups
                )


@triton.jit
def scales_for(
    tile: Tile,
    scales: tl.tensor,
    span: Span,
    line: tl.tensor,
    block: tl.tensor,
    END: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[TensorScales, tl.tensor, tl.tensor]:
    """For a tile's lines below `END`: their tensor-wide scales, and where their blocks' scales go."""
    if tile.cursor is None:
        group = tile.strip.group
        pointers, mask = scales_at(scales, span, line, block, CONFIG.swizzled)
    else:
        first = tile.strip.index * BLOCK
        group, padded = place_rows(tile.grid, tile.cursor, first + line, first + END)
        group = tl.where(line < span.valid_lines, group, tile.grid.groups)
        if CONFIG.swizzled:
            atom_row = scales + ((padded >> 7) - tile.strip.index) * (ceil_div_by(span.line_blocks, 4) * 512)
            pointers, mask = scales_at(atom_row, span, padded & (BLOCK - 1), block, True)
            mask &= line < span.valid_lines
        else:
            pointers, mask = scales_at(scales, span, line, block, False)
    if CONFIG.per_row:
        given = tl.load(tile.given + _row_number(tile, line), line < tile.strip.count, other=1)
        second = tensor_scales(given, CONFIG)
    else:
        second = _scales_of(tile, group, CONFIG)
    return second, pointers, mask


@triton.jit
def _row_number(tile: Tile, line: tl.tensor) -> tl.tensor:
    return tile.strip.matrix.to(tl.int64) * tile.grid.height + tile.strip.first + line


@triton.jit
def _scales_of(tile: Tile, group: tl.tensor, CONFIG: tl.constexpr) -> TensorScales:
    if tile.given is None:
        scales = TensorScales(1.0, 1.0)
    else:
        given = tl.load(
            tile.given + group.to(tl.int64) * tile.given_stride, group < tile.grid.groups, other=1
        )
        scales = tensor_scales(given, CONFIG)
    return scales
