"""The reduction behind NVFP4's tensor-wide scales. Its atomics are on integers, so their order is moot."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant.micro.row_groups import following, seek, starts_before
from narrowgauge.quant.micro.strips import UNSPECIALIZED, Grid, locate, plan
from narrowgauge.quant.stacks import stacking
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

_WARPS = 4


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
    if offs is None:
        tl.atomic_max(amax + strip.matrix, tl.max(bits), sem="relaxed")
    else:
        by_row, own = tl.max(bits, 1), strip.index * BLOCK + lane
        while starts_before(grid, cursor, (strip.index + 1) * BLOCK):
            after = following(grid, cursor)
            largest = tl.max(tl.where((cursor.start <= own) & (own < after.start), by_row, -1), 0)
            tl.atomic_max(amax + cursor.group, largest, sem="relaxed")
            cursor = after


def find_amax(x: torch.Tensor, offs: torch.Tensor | None, via: torch.dtype, amax: torch.Tensor) -> None:
    programs, grid = plan(x, offs, x.shape[-2], across_groups=True)
    arguments = (x, stacking(x)[1], *x.stride()[-2:], amax, *grid)
    launch(x.device, Launch(reduce_amax, programs, arguments, (TRITON_DTYPES[via],), _WARPS))
