"""The reduction behind NVFP4's tensor-wide scales. Its atomics are on integers, so their order is moot."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.launch import TRITON_DTYPES, Launch, launch
from narrowgauge.quant.micro.strips import UNSPECIALIZED, WARP, Grid, locate, plan
from narrowgauge.quant.stacks import stacking

_WIDTH, _WARPS = 128, 8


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
    WIDTH: tl.constexpr,
    VIA: tl.constexpr,
) -> None:
    # From the end, so that the cast finds the start of x in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    grid = Grid(offs, groups, height, width, strips)
    strip, column_tile = locate(program, grid, tl.arange(0, WARP), BLOCK, WIDTH)
    if strip.live > 0:
        row = tl.arange(0, BLOCK)[:, None]
        column = column_tile.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
        tile = x + strip.matrix * matrix_stride + (strip.first + row) * row_stride + column * column_stride
        values = tl.load(tile, (row < strip.live) & (column < width), other=0.0).to(VIA).to(tl.float32)
        tl.atomic_max(amax + strip.group, tl.max(elements.finite_magnitude_bits(values)), sem="relaxed")


def find_amax(x: torch.Tensor, offs: torch.Tensor | None, via: torch.dtype, amax: torch.Tensor) -> None:
    programs, grid = plan(x, offs, x.shape[-2], _WIDTH)
    arguments = (x, stacking(x)[1], *x.stride()[-2:], amax, *grid)
    launch(x.device, Launch(reduce_amax, programs, arguments, (_WIDTH, TRITON_DTYPES[via]), _WARPS))
