"""The cross-rank reduction epilogue of GEMM + reduce-scatter, for the portable and the Hopper kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.core.formats import BLOCK, ceil_div, next_power_of_two
from narrowgauge.fused import heuristics
from narrowgauge.gemm.schedule import TileCoord
from narrowgauge.runtime.launch import constants

_BLOCK_M = tl.constexpr(BLOCK)


@dataclass(frozen=True)
class ReduceConfig:
    """A kernel's compile-time parameters."""

    ranks: int
    strips: int  # a power of two, so with 3, 5, 6 or 7 ranks some are empty
    strip_rows: int
    group_m: int
    scatters: bool

    @classmethod
    def choose(cls, space: Workspace, scatters: bool) -> "ReduceConfig":
        strips = next_power_of_two(space.ranks)
        return cls(space.ranks, strips, BLOCK // strips, heuristics.group_m(space.blocks), scatters)

    @property
    def each_rank(self) -> tl.tuple:
        return constants(self.ranks)

    def count_tiles(self, shard: int, columns: int, block_n: int) -> int:
        return ceil_div(shard, self.strip_rows) * ceil_div(columns, block_n)


class Target(NamedTuple):
    out: tl.tensor
    shard: tl.tensor  # rows that each rank owns
    columns: tl.tensor


@triton.jit
def buffer(state: tl.tensor, step: tl.tensor, rank: tl.tensor, target: Target) -> tl.tensor:
    """It holds a tile's partial results, and after them this rank's reduced strip of the tile before."""
    return channels.buffer(state, step, rank).to(target.out.dtype)


@triton.jit
def _store_rows(
    target: Target,
    rank: tl.tensor,
    coord: TileCoord,
    top: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    values: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Addresses are scalar as far as possible, since the communication warps have few registers."""
    row = coord.row // CONFIG.strips + top
    out_row = row if CONFIG.scatters else rank * target.shard + row
    first = out_row.to(tl.int64) * target.columns + coord.column
    mask = (offs_m < target.shard - row) & (offs_n < target.columns - coord.column)
    tl.store(target.out + first + (offs_m * target.columns + offs_n), values, mask)


@triton.jit
def _reduce_strip(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`offs_m` and `offs_n` index the part of a strip that is in registers at one time."""
    buffers = [buffer(channel.state, channel.step, rank, target) for rank in CONFIG.each_rank]
    own = buffer(channel.state, channel.step + 1, channel.rank, target)
    within = offs_m * offs_n.shape[1] + offs_n
    for top in range(0, CONFIG.strip_rows, offs_m.shape[0]):
        start = (channel.rank * CONFIG.strip_rows + top) * offs_n.shape[1]
        parts = [tl.load(first + start + within) for first in buffers]
        acc = parts[0].to(tl.float32)
        for rank in tl.static_range(1, len(parts)):
            acc += parts[rank]
        values = acc.to(target.out.dtype.element_ty)
        _store_rows(target, channel.rank, coord, top, offs_m, offs_n, values, CONFIG)
        if not CONFIG.scatters:
            tl.store(own + (_BLOCK_M + top) * offs_n.shape[1] + within, values)


@triton.jit
def _gather_strips(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The other ranks' reduced strips of the tile at `coord`, from the previous step."""
    for shift in range(1, CONFIG.ranks):
        rank = (channel.rank + shift) % CONFIG.ranks
        theirs = buffer(channel.state, channel.step, rank, target) + _BLOCK_M * offs_n.shape[1]
        for top in range(0, CONFIG.strip_rows, offs_m.shape[0]):
            values = tl.load(theirs + top * offs_n.shape[1] + (offs_m * offs_n.shape[1] + offs_n))
            _store_rows(target, rank, coord, top, offs_m, offs_n, values, CONFIG)


@triton.jit
def reduce_tile(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    previous: TileCoord,
    offs_m: tl.tensor,
    gather_offs_m: tl.tensor,
    offs_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`previous` has no rows at a block's first tile. Gathering has the registers for `gather_offs_m`."""
    _reduce_strip(channel, target, coord, offs_m, offs_n, CONFIG)
    if not CONFIG.scatters and previous.row_end > 0:
        _gather_strips(channel, target, previous, gather_offs_m, offs_n, CONFIG)


@triton.jit
def finish(
    channel: Channel,
    target: Target,
    last: TileCoord,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    if not CONFIG.scatters:
        channel = channels.barrier(channel)
        _gather_strips(channel, target, last, offs_m, offs_n, CONFIG)
    if not channels.end(channel):
        rows = target.shard.to(tl.int64) * (1 if CONFIG.scatters else CONFIG.ranks)
        tiles.poison(target.out, rows * target.columns, offs_m * offs_n.shape[1] + offs_n)
