"""In portable Triton, a block computes a tile, publishes it and reduces it, with no overlap."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.fused.matmul_reduce import count_bytes, reduce_epilogue
from narrowgauge.fused.matmul_reduce.reduce_epilogue import ReduceConfig, Target
from narrowgauge.gemm.schedule import Problem, TileCoord, tile_coord
from narrowgauge.runtime.launch import Launch

_BLOCK, _BLOCK_K = tl.constexpr(128), tl.constexpr(64)


@triton.jit(do_not_specialize=["shard", "tiles", "tag"])
def portable_gemm_reduce(
    a: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    b: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    shard: tl.tensor,
    columns: tl.tensor,
    tiles: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    CONFIG: tl.constexpr,
) -> None:
    channel, target = channels.begin(state, tag), Target(out, shard, columns)
    problem, previous = Problem(None, 1, shard * CONFIG.strips, columns), TileCoord(0, 0, 0, 0)
    tile_m = tl.arange(0, _BLOCK)[:, None]
    tile_n = tl.arange(0, _BLOCK)[None, :]
    offs_m = tl.arange(0, 16)[:, None]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        coord = tile_coord(tile, problem, _BLOCK, CONFIG.group_m, False)
        rank, row = tile_m // CONFIG.strip_rows, coord.row // CONFIG.strips + tile_m % CONFIG.strip_rows
        rows = a + (rank * shard + row).to(tl.int64) * stride_am
        is_row = (rank < CONFIG.ranks) & (row < shard)
        column = coord.column.to(tl.int64) + tile_n
        acc = tl.zeros([_BLOCK, _BLOCK], tl.float32)
        for k0 in range(0, k, _BLOCK_K):
            offs_k = k0 + tl.arange(0, _BLOCK_K).to(tl.int64)
            a_tile = tl.load(rows + offs_k[None, :] * stride_ak, is_row & (offs_k[None, :] < k), other=0.0)
            mask = (column < columns) & (offs_k[:, None] < k)
            acc = tl.dot(
                a_tile, tl.load(b + offs_k[:, None] * stride_bk + column * stride_bn, mask, other=0.0), acc
            )
        own = reduce_epilogue.buffer(state, channel.step + 1, channel.rank, target)
        tl.store(own + tile_m * _BLOCK + tile_n, acc.to(out.dtype.element_ty))
        channel = channels.barrier(channel)
        reduce_epilogue.reduce_tile(channel, target, coord, previous, offs_m, offs_m, tile_n, CONFIG)
        previous = coord
    reduce_epilogue.finish(channel, target, previous, offs_m, tile_n, CONFIG)


@traffic.counted(count_bytes)
def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    space, (rows, k), columns = transport.workspace, a.shape, b.shape[1]
    config, shard = ReduceConfig.choose(space, len(out) < rows), rows // space.ranks
    tiles = config.count_tiles(shard, columns, _BLOCK.value)
    arguments = (a, *a.stride(), b, *b.stride(), out, k, shard, columns, tiles, space.state, tag)
    transport.launch(Launch(portable_gemm_reduce, min(tiles, space.blocks), arguments, (config,), warps=8))
