"""In portable Triton, a block computes a tile, sends it and settles it, one after another."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.launch import Launch
from narrowgauge.fused import plans
from narrowgauge.fused.matmul_reduce import settling
from narrowgauge.fused.matmul_reduce.settling import Target
from narrowgauge.gemm.schedule import Place, Problem, count_tiles, locate

_SIDE, _STEP = tl.constexpr(128), tl.constexpr(64)


@triton.jit(do_not_specialize=["rows", "shard", "tag"])
def portable_gemm_reduce(
    a: tl.tensor,
    a_row: tl.tensor,
    a_step: tl.tensor,
    b: tl.tensor,
    b_step: tl.tensor,
    b_column: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    shard: tl.tensor,
    columns: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    RANKS: tl.constexpr,
    BAND: tl.constexpr,
    SCATTERS: tl.constexpr,
) -> None:
    channel, target = channels.begin(state, tag), Target(out, rows, shard, columns)
    problem, before = Problem(None, RANKS, shard, columns), Place(0, 0, 0, 0)
    down, across, line = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :], tl.arange(0, 32)[:, None]
    for tile in range(tl.program_id(0), count_tiles(problem, _SIDE, False), tl.num_programs(0)):
        place = locate(tile, problem, _SIDE, BAND, False)
        row, column = place.row.to(tl.int64) + down, place.column.to(tl.int64) + across
        sums = tl.zeros([_SIDE, _SIDE], tl.float32)
        for done in range(0, depth, _STEP):
            step = done + tl.arange(0, _STEP).to(tl.int64)
            left = tl.load(
                a + row * a_row + step[None, :] * a_step, (row < rows) & (step[None, :] < depth), other=0.0
            )
            right = tl.load(
                b + step[:, None] * b_step + column * b_column,
                (column < columns) & (step[:, None] < depth),
                other=0.0,
            )
            sums = tl.dot(left, right, sums)
        theirs = settling.cell(state, channel.step + 1, place.row // shard, channel.rank, target, RANKS)
        tl.store(theirs + down * _SIDE + across, sums.to(out.dtype.element_ty), row < place.row_end)
        channel = channels.barrier(channel)
        settling.add_up(channel, target, place, line, across, RANKS, SCATTERS)
        if not SCATTERS:
            settling.collect(channel, target, before, down, across, RANKS)
            before = place
    if not SCATTERS:
        channel = channels.barrier(channel)
        settling.collect(channel, target, before, down, across, RANKS)
    settling.close(channel, target, tl.arange(0, 4096), SCATTERS)


def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    space, (rows, depth), columns = transport.workspace, a.shape, b.shape[1]
    shard = ceil_div(rows, space.ranks)
    tiles = space.ranks * ceil_div(shard, _SIDE.value) * ceil_div(columns, _SIDE.value)
    arguments = (a, *a.stride(), b, *b.stride(), out, depth, rows, shard, columns, space.state, tag)
    constants = (space.ranks, plans.band(space.blocks), len(out) < rows)
    transport.launch(Launch(portable_gemm_reduce, min(tiles, space.blocks), arguments, constants, warps=8))
