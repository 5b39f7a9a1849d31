"""What follows a tile's barrier, in the portable kernel and in Hopper's alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.channels import CELL_BYTES, Channel
from narrowgauge.gemm.schedule import Place


class Target(NamedTuple):
    out: tl.tensor
    rows: tl.tensor  # of the whole product
    shard: tl.tensor  # rows that each rank owns
    columns: tl.tensor


@triton.jit
def cell(
    state: tl.tensor, step: tl.tensor, rank: tl.tensor, index: tl.tensor, target: Target, RANKS: tl.constexpr
) -> tl.tensor:
    """Cell p holds rank p's part of a tile, row by row, and cell RANKS the sum."""
    return (channels.slot(state, step, rank, RANKS) + index * CELL_BYTES).to(target.out.dtype)


@triton.jit
def _write(
    target: Target, place: Place, first: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor
) -> None:
    """`first` is the row of the product that `out` starts at."""
    inside = (place.row + row < tl.minimum(place.row_end, target.rows)) & (
        place.column + column < target.columns
    )
    tl.store(
        target.out + (place.row - first + row).to(tl.int64) * target.columns + place.column + column,
        values,
        inside,
    )


@triton.jit
def add_up(
    channel: Channel,
    target: Target,
    place: Place,
    line: tl.tensor,
    column: tl.tensor,
    RANKS: tl.constexpr,
    SCATTERS: tl.constexpr,
) -> None:
    """`line` and `column` index the part of a tile that is in registers at one time."""
    if place.row // target.shard == channel.rank:
        for top in range(0, place.row_end - place.row, line.shape[0]):
            within = (top + line) * column.shape[1] + column
            total = tl.load(cell(channel.state, channel.step, channel.rank, 0, target, RANKS) + within).to(
                tl.float32
            )
            for rank in tl.static_range(1, RANKS):
                total += tl.load(
                    cell(channel.state, channel.step, channel.rank, rank, target, RANKS) + within
                )
            values = total.to(target.out.dtype.element_ty)
            _write(target, place, channel.rank * target.shard if SCATTERS else 0, top + line, column, values)
            if not SCATTERS:
                tl.store(
                    cell(channel.state, channel.step + 1, channel.rank, RANKS, target, RANKS) + within, values
                )


@triton.jit
def collect(
    channel: Channel, target: Target, place: Place, line: tl.tensor, column: tl.tensor, RANKS: tl.constexpr
) -> None:
    """The sum of the tile at `place`, from the step before."""
    owner = place.row // target.shard
    if owner != channel.rank:
        theirs = cell(channel.state, channel.step, owner, RANKS, target, RANKS)
        for top in range(0, place.row_end - place.row, line.shape[0]):
            _write(
                target,
                place,
                0,
                top + line,
                column,
                tl.load(theirs + (top + line) * column.shape[1] + column),
            )


@triton.jit
def close(channel: Channel, target: Target, lanes: tl.tensor, SCATTERS: tl.constexpr) -> None:
    if not channels.end(channel):
        tiles.poison(
            target.out, (target.shard if SCATTERS else target.rows).to(tl.int64) * target.columns, lanes
        )
