"""`all_to_all_v`. Every block learns all ranks' splits, so all agree on faults and on rounds."""

import triton
import triton.language as tl

from narrowgauge.comm import faults, layout
from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.channels import Channel

_OVERFLOW, _BAD_SPLITS = tl.constexpr(faults.OVERFLOW), tl.constexpr(faults.BAD_SPLITS)
_RANKS = tl.constexpr(layout.MAX_RANKS)
# In a slot, a rank's rows and capacity follow its splits.
_ROWS, _CAPACITY = tl.constexpr(layout.MAX_RANKS), tl.constexpr(layout.MAX_RANKS + 1)


@triton.jit
def _share_splits(
    channel: Channel, splits: tl.tensor, rows: tl.tensor, capacity: tl.tensor, RANKS: tl.constexpr
) -> tuple[Channel, tl.tensor]:
    """The rows from each rank (down) to each rank (across). After any fault, these are zeros."""
    lane = tl.arange(0, _RANKS)
    own = channels.slot(channel.state, channel.step + 1, channel.rank).to(channel.state.dtype)
    tl.store(own + lane, tl.load(splits + lane, lane < RANKS, other=0))
    tl.store(own + _ROWS, rows)
    tl.store(own + _CAPACITY, capacity)
    channel = channels.barrier(channel)
    is_rank = (lane < RANKS) & channels.is_sound(channel.state)
    theirs = channels.slot(channel.state, channel.step, lane).to(channel.state.dtype)
    table = tl.load(theirs[:, None] + lane[None, :], is_rank[:, None], other=0)
    held, room = tl.load(theirs + _ROWS, is_rank, other=0), tl.load(theirs + _CAPACITY, is_rank, other=0)

    is_bad = (tl.min(table, 1) < 0) | (tl.max(table, 1) > held) | (tl.sum(table, 1) > held)
    bad, needed = tl.max(tl.where(is_bad, lane, -1), 0), tl.sum(table, 0)
    full = tl.max(tl.where(needed > room, lane, -1), 0)
    channels.report(channel, bad >= 0, _BAD_SPLITS, bad, 0)
    channels.report(channel, (bad < 0) & (full >= 0), _OVERFLOW, full, _pick(needed, full))
    return channel, tl.where((bad < 0) & (full < 0), table, 0)


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _RANKS) == index, values, 0), 0)


@triton.jit
def _sum_below(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _RANKS) < index, values, 0), 0)


@triton.jit
def _messages(x: tl.tensor, counts: tl.tensor, width: tl.tensor, METHOD: tl.constexpr) -> tl.tuple:
    """Runs of rows that follow each other."""
    return [
        tiles.whole(x + _sum_below(counts, rank) * width, _pick(counts, rank) * width, METHOD.width)
        for rank in METHOD.each_rank
    ]


@triton.jit
def _offer(
    channel: Channel, sources: tl.tuple, first: tl.tensor, end: tl.tensor, METHOD: tl.constexpr
) -> Channel:
    """As `rounds.offer`, but each rank's message has a start and a length of its own."""
    for tile in range(first, end):
        values = [tiles.load_once(source, 0, tile, METHOD) for source in sources]
        for rank in tl.static_range(len(values)):
            own = rounds.cell(channel, 1, channel.rank, (tile - first) * METHOD.ranks + rank, METHOD)
            tiles.put(own, sources[rank], 0, tile, values[rank], METHOD)
    return channels.barrier(channel)


@triton.jit(do_not_specialize=["rows", "capacity", "tag", "longest_round"])
def portable_ragged_all_to_all(
    x: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_splits: tl.tensor,
    rows: tl.int64,
    capacity: tl.int64,
    width: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    longest_round: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    TILE: tl.constexpr = METHOD.height * METHOD.width
    channel, table = _share_splits(channels.begin(state, tag), splits, rows, capacity, METHOD.ranks)
    lane, program, programs = tl.arange(0, _RANKS), tl.program_id(0), tl.num_programs(0)
    received = tl.sum(tl.where(lane[None, :] == channel.rank, table, 0), 1)
    tl.store(out_splits + lane, received, (lane < METHOD.ranks) & (program == 0))
    targets = _messages(out, received, width, METHOD)
    if offsets is None:
        sources = _messages(x, tl.sum(tl.where(lane[:, None] == channel.rank, table, 0), 0), width, METHOD)
    else:
        starts = tl.sum(tl.where(lane[None, :] < channel.rank, table, 0), 1)
        sources = [
            tiles.alike(targets[rank], channels.on_rank(x, offsets, rank) + _pick(starts, rank) * width)
            for rank in METHOD.each_rank
        ]

    tile_count = tl.cdiv(tl.max(table) * width, TILE).to(tl.int32)
    length = tl.maximum(tl.minimum(longest_round, tl.cdiv(tile_count, programs)), 1)
    for first in range(program * length, tile_count, programs * length):
        end = tl.minimum(first + length, tile_count)
        if offsets is None:
            channel = _offer(channel, sources, first, end, METHOD)
        for tile in range(first, end):
            if offsets is None:
                index = (tile - first) * METHOD.ranks + channel.rank
                values = [
                    tiles.get(rounds.cell(channel, 0, rank, index, METHOD), targets[rank], 0, tile, METHOD)
                    for rank in METHOD.each_rank
                ]
            else:
                values = [tiles.load(source, 0, tile, METHOD) for source in sources]
            for rank in tl.static_range(len(values)):
                tiles.store(targets[rank], 0, tile, values[rank], METHOD)
    if offsets is not None:
        channel = channels.barrier(channel)

    filled = tl.sum(received, 0)
    tail = tiles.whole(out + filled * width, (capacity - filled) * width, METHOD.width)
    if channels.end(channel):
        for tile in range(program, tl.cdiv(tail.count, TILE), programs):
            tiles.store(tail, 0, tile, tl.cast(0, tl.int32), METHOD)
    else:
        tiles.poison(out, capacity * width, tl.arange(0, 8192))
