"""The reductions behind NVFP4's second scales. Their atomics are on integers, so the order is moot."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant.micro.cast import LEAST_BIASED_EXPONENT, ROW_EXPONENT
from narrowgauge.quant.micro.strips import (
    UNSPECIALIZED,
    Grid,
    locate,
    next_group,
    plan_grid,
    seek,
    starts_before,
)
from narrowgauge.quant.stacks import stacking
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

_WARPS, _ROW_CHUNK = 4, tl.constexpr(1024)
_ROW_EXPONENT, _LEAST_EXPONENT = tl.constexpr(ROW_EXPONENT), tl.constexpr(LEAST_BIASED_EXPONENT)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def reduce_amax(
    x: tl.tensor,
    matrix_stride: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    amax: tl.tensor,
    offs: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    strips: tl.tensor,
    VIA: tl.constexpr,
    PER_ROW: tl.constexpr,
) -> None:
    # From the end, so that the cast finds the start of x in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    grid = Grid(offs, groups, height, width, strips)
    lane = tl.arange(0, BLOCK)
    strip, column_tile = locate(program, Grid(None, 1, height, width, strips), lane, BLOCK)
    row, column = lane[:, None], column_tile.to(tl.int64) * BLOCK + lane[None, :]
    tile = x + strip.matrix * matrix_stride + (strip.first + row) * row_stride + column * column_stride
    values = tl.load(tile, (row < strip.count) & (column < width), other=0.0)
    if offs is not None:
        cursor, _ = seek(grid, strip.index * BLOCK, lane)
    bits = elements.finite_magnitude_bits(values.to(VIA).to(tl.float32))
    if PER_ROW:
        own = amax + strip.matrix * tl.cast(height, tl.int64) + strip.first + lane
        tl.atomic_max(own, tl.max(bits, 1), lane < strip.count, sem="relaxed")
    elif offs is None:
        tl.atomic_max(amax + strip.matrix, tl.max(bits), sem="relaxed")
    else:
        row_amax, own = tl.max(bits, 1), strip.index * BLOCK + lane
        while starts_before(grid, cursor, (strip.index + 1) * BLOCK):
            after = next_group(grid, cursor)
            largest = tl.max(tl.where((cursor.start <= own) & (own < after.start), row_amax, -1), 0)
            tl.atomic_max(amax + cursor.group, largest, sem="relaxed")
            cursor = after


@triton.jit
def power_of_row(amax_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What a row is divided by, and its reciprocal."""
    exponent = tl.maximum(amax_bits >> 23, _LEAST_EXPONENT) - _ROW_EXPONENT
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def normalize_each_row(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    out: tl.tensor,
    row_scale: tl.tensor,
    width: tl.tensor,
) -> None:
    """The second read of a row finds it in the cache."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _ROW_CHUNK).to(tl.int64)
    VIA: tl.constexpr = out.dtype.element_ty
    x, largest = x + row * row_stride, tl.zeros([_ROW_CHUNK], tl.int32)
    for first in range(0, width, _ROW_CHUNK):
        values = tl.load(x + (first + lane) * column_stride, first + lane < width, other=0.0)
        largest = tl.maximum(largest, elements.finite_magnitude_bits(values.to(VIA).to(tl.float32)))
    power, factor = power_of_row(tl.max(largest, 0))
    tl.store(row_scale + row, power)
    for first in range(0, width, _ROW_CHUNK):
        values = tl.load(x + (first + lane) * column_stride, first + lane < width, other=0.0)
        tl.store(
            out + row * width + first + lane,
            (values.to(VIA).to(tl.float32) * factor).to(VIA),
            first + lane < width,
        )


def normalize_rows(x: torch.Tensor, out: torch.Tensor, row_scale: torch.Tensor) -> None:
    launch(x.device, Launch(normalize_each_row, x.shape[0], (x, *x.stride(), out, row_scale, x.shape[1])))


def find_amax(
    x: torch.Tensor, offs: torch.Tensor | None, via: torch.dtype, amax: torch.Tensor, per_row: bool
) -> None:
    programs, grid = plan_grid(x, offs, x.shape[-2], across_groups=True)
    arguments = (x, stacking(x)[1], *x.stride()[-2:], amax, *grid)
    launch(x.device, Launch(reduce_amax, programs, arguments, (TRITON_DTYPES[via], per_row), _WARPS))
