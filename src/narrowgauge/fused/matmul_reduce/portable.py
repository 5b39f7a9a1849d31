"""In portable Triton, a block computes a tile, sends it and settles it, one after another."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.fused.matmul_reduce import settling
from narrowgauge.fused.matmul_reduce.settling import Method, Target
from narrowgauge.gemm.schedule import Problem, TileCoord, tile_coord
from narrowgauge.runtime.launch import Launch

_SIDE, _STEP = tl.constexpr(128), tl.constexpr(64)


@triton.jit(do_not_specialize=["shard", "tiles", "tag"])
def portable_gemm_reduce(
    a: tl.tensor,
    a_row: tl.tensor,
    a_step: tl.tensor,
    b: tl.tensor,
    b_step: tl.tensor,
    b_column: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    shard: tl.tensor,
    columns: tl.tensor,
    tiles: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    METHOD: tl.constexpr,
) -> None:
    channel, target = channels.begin(state, tag), Target(out, shard, columns)
    problem, before = Problem(None, 1, shard * METHOD.strips, columns), TileCoord(0, 0, 0, 0)
    down, across, line = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :], tl.arange(0, 16)[:, None]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        coord = tile_coord(tile, problem, _SIDE, METHOD.group_m, False)
        owner, row = down // METHOD.height, coord.row // METHOD.strips + down % METHOD.height
        rows, is_row = a + (owner * shard + row).to(tl.int64) * a_row, (owner < METHOD.ranks) & (row < shard)
        column = coord.column.to(tl.int64) + across
        acc = tl.zeros([_SIDE, _SIDE], tl.float32)
        for done in range(0, depth, _STEP):
            step = done + tl.arange(0, _STEP).to(tl.int64)
            left = tl.load(rows + step[None, :] * a_step, is_row & (step[None, :] < depth), other=0.0)
            inside = (column < columns) & (step[:, None] < depth)
            acc = tl.dot(
                left, tl.load(b + step[:, None] * b_step + column * b_column, inside, other=0.0), acc
            )
        own = settling.slot(state, channel.step + 1, channel.rank, target)
        tl.store(own + down * _SIDE + across, acc.to(out.dtype.element_ty))
        channel = channels.barrier(channel)
        settling.settle(channel, target, coord, before, line, line, across, METHOD)
        before = coord
    settling.finish(channel, target, before, line, across, METHOD)


def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    space, (rows, depth), columns = transport.workspace, a.shape, b.shape[1]
    method, shard = Method.choose(space, len(out) < rows), rows // space.ranks
    tiles = method.count_tiles(shard, columns, _SIDE.value)
    arguments = (a, *a.stride(), b, *b.stride(), out, depth, shard, columns, tiles, space.state, tag)
    transport.launch(Launch(portable_gemm_reduce, min(tiles, space.blocks), arguments, (method,), warps=8))
