"""What follows a tile's barrier, in the portable kernel and in Hopper's alike."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.core.formats import BLOCK, ceil_div, next_power_of_two
from narrowgauge.fused import plans
from narrowgauge.gemm.schedule import TileCoord
from narrowgauge.runtime.launch import constants

_TILE_HEIGHT = tl.constexpr(BLOCK)


@dataclass(frozen=True)
class Method:
    """All that a kernel is compiled for."""

    ranks: int
    strips: int  # a power of two, so with 3, 5, 6 or 7 ranks some are empty
    height: int  # of a strip
    group_m: int
    scatters: bool

    @classmethod
    def choose(cls, space: Workspace, scatters: bool) -> "Method":
        strips = next_power_of_two(space.ranks)
        return cls(space.ranks, strips, BLOCK // strips, plans.group_m(space.blocks), scatters)

    @property
    def each_rank(self) -> tl.tuple:
        return constants(self.ranks)

    def count_tiles(self, shard: int, columns: int, width: int) -> int:
        return ceil_div(shard, self.height) * ceil_div(columns, width)


class Target(NamedTuple):
    out: tl.tensor
    shard: tl.tensor  # rows that each rank owns
    columns: tl.tensor


@triton.jit
def slot(state: tl.tensor, step: tl.tensor, rank: tl.tensor, target: Target) -> tl.tensor:
    """The lines of a tile, and after them those of this rank's sum."""
    return channels.slot(state, step, rank).to(target.out.dtype)


@triton.jit
def _write(
    target: Target,
    owner: tl.tensor,
    coord: TileCoord,
    top: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """All that can be is worked out in scalars, since a courier has few registers."""
    row = coord.row // METHOD.strips + top
    out_row = row if METHOD.scatters else owner * target.shard + row
    first = out_row.to(tl.int64) * target.columns + coord.column
    inside = (line < target.shard - row) & (column < target.columns - coord.column)
    tl.store(target.out + first + (line * target.columns + column), values, inside)


@triton.jit
def _add_up(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    line: tl.tensor,
    column: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """`line` and `column` index the part of a strip that is in registers at one time."""
    slots = [slot(channel.state, channel.step, rank, target) for rank in METHOD.each_rank]
    own, within = slot(channel.state, channel.step + 1, channel.rank, target), line * column.shape[1] + column
    for top in range(0, METHOD.height, line.shape[0]):
        start = (channel.rank * METHOD.height + top) * column.shape[1]
        parts = [tl.load(first + start + within) for first in slots]
        total = parts[0].to(tl.float32)
        for rank in tl.static_range(1, len(parts)):
            total += parts[rank]
        values = total.to(target.out.dtype.element_ty)
        _write(target, channel.rank, coord, top, line, column, values, METHOD)
        if not METHOD.scatters:
            tl.store(own + (_TILE_HEIGHT + top) * column.shape[1] + within, values)


@triton.jit
def _collect(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    line: tl.tensor,
    column: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """The other ranks' sums of the tile at `coord`, from the step before."""
    for turn in range(1, METHOD.ranks):
        owner = (channel.rank + turn) % METHOD.ranks
        theirs = slot(channel.state, channel.step, owner, target) + _TILE_HEIGHT * column.shape[1]
        for top in range(0, METHOD.height, line.shape[0]):
            values = tl.load(theirs + top * column.shape[1] + (line * column.shape[1] + column))
            _write(target, owner, coord, top, line, column, values, METHOD)


@triton.jit
def settle(
    channel: Channel,
    target: Target,
    coord: TileCoord,
    before: TileCoord,
    line: tl.tensor,
    more_lines: tl.tensor,
    column: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """`before` has no rows at a block's first tile. Collecting has the registers for `more_lines`."""
    _add_up(channel, target, coord, line, column, METHOD)
    if not METHOD.scatters and before.row_end > 0:
        _collect(channel, target, before, more_lines, column, METHOD)


@triton.jit
def finish(
    channel: Channel,
    target: Target,
    last: TileCoord,
    line: tl.tensor,
    column: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    if not METHOD.scatters:
        channel = channels.barrier(channel)
        _collect(channel, target, last, line, column, METHOD)
    if not channels.end(channel):
        rows = target.shard.to(tl.int64) * (1 if METHOD.scatters else METHOD.ranks)
        tiles.poison(target.out, rows * target.columns, line * column.shape[1] + column)
