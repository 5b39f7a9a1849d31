"""`all_to_all_v` and its kin. Every block learns all ranks' splits, so all agree on faults and on rounds."""

import triton
import triton.language as tl

from narrowgauge.comm import faults, layout
from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.channels import Channel

_OVERFLOW, _BAD_SPLITS = tl.constexpr(faults.OVERFLOW), tl.constexpr(faults.BAD_SPLITS)
_RANKS = tl.constexpr(layout.MAX_RANKS)
# In the buffer, a rank's rows and capacity follow its splits.
_ROWS, _CAPACITY = tl.constexpr(layout.MAX_RANKS), tl.constexpr(layout.MAX_RANKS + 1)


@triton.jit
def _gather_splits(
    channel: Channel,
    splits: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    RANKS: tl.constexpr,
    GATHERS: tl.constexpr,
) -> tuple[Channel, tl.tensor]:
    """`table[source, destination]` counts rows. After any fault, these are zeros."""
    lane = tl.arange(0, _RANKS)
    own = channels.buffer(channel.state, channel.step + 1, channel.rank).to(channel.state.dtype)
    tl.store(own + lane, tl.load(splits + lane, lane < RANKS, other=0))
    tl.store(own + _ROWS, rows)
    tl.store(own + _CAPACITY, capacity)
    channel = channels.barrier(channel)
    is_rank = (lane < RANKS) & channels.is_healthy(channel.state)
    theirs = channels.buffer(channel.state, channel.step, lane).to(channel.state.dtype)
    table = tl.load(theirs[:, None] + lane[None, :], is_rank[:, None], other=0)
    row_counts = tl.load(theirs + _ROWS, is_rank, other=0)
    capacities = tl.load(theirs + _CAPACITY, is_rank, other=0)

    is_bad = (tl.min(table, 1) < 0) | (tl.max(table, 1) > row_counts)
    if not GATHERS:
        is_bad |= tl.sum(table, 1) > row_counts
    bad, needed = tl.max(tl.where(is_bad, lane, -1), 0), tl.sum(table, 0)
    full = tl.max(tl.where(needed > capacities, lane, -1), 0)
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
def _messages(
    x: tl.tensor, counts: tl.tensor, width: tl.tensor, CONFIG: tl.constexpr, SHARED: tl.constexpr
) -> tl.tuple:
    """One message for each rank: consecutive runs of `counts` rows, or if SHARED the first ones."""
    return [
        tiles.single_chunk(
            x if SHARED else x + _sum_below(counts, rank) * width,
            _pick(counts, rank) * width,
            CONFIG.block_cols,
        )
        for rank in CONFIG.each_rank
    ]


@triton.jit
def _publish(
    channel: Channel, sources: tl.tuple, first: tl.tensor, end: tl.tensor, CONFIG: tl.constexpr
) -> Channel:
    """As `rounds.publish`, but each rank's message has a start and a length of its own."""
    for tile in range(first, end):
        values = [tiles.load_once(source, 0, tile, CONFIG) for source in sources]
        for rank in tl.static_range(len(values)):
            own = rounds.staged_tile(channel, 1, channel.rank, (tile - first) * CONFIG.ranks + rank, CONFIG)
            tiles.store_staged(own, sources[rank], 0, tile, values[rank], CONFIG)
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
    CONFIG: tl.constexpr,
    GATHERS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = CONFIG.block_rows * CONFIG.block_cols
    channel, table = _gather_splits(channels.begin(state, tag), splits, rows, capacity, CONFIG.ranks, GATHERS)
    lane, program, programs = tl.arange(0, _RANKS), tl.program_id(0), tl.num_programs(0)
    received = tl.sum(tl.where(lane[None, :] == channel.rank, table, 0), 1)
    tl.store(out_splits + lane, received, (lane < CONFIG.ranks) & (program == 0))
    targets = _messages(out, received, width, CONFIG, False)
    if offsets is None:
        sources = _messages(
            x, tl.sum(tl.where(lane[:, None] == channel.rank, table, 0), 0), width, CONFIG, GATHERS
        )
    else:
        starts = tl.sum(tl.where(lane[None, :] < (0 if GATHERS else channel.rank), table, 0), 1)
        sources = [
            tiles.rebase(targets[rank], channels.on_rank(x, offsets, rank) + _pick(starts, rank) * width)
            for rank in CONFIG.each_rank
        ]

    tile_count = tl.cdiv(tl.max(table) * width, TILE).to(tl.int32)
    length = tl.maximum(tl.minimum(longest_round, tl.cdiv(tile_count, programs)), 1)
    for first in range(program * length, tile_count, programs * length):
        end = tl.minimum(first + length, tile_count)
        if offsets is None:
            channel = _publish(channel, sources, first, end, CONFIG)
        for tile in range(first, end):
            if offsets is None:
                index = (tile - first) * CONFIG.ranks + channel.rank
                values = [
                    tiles.load_staged(
                        rounds.staged_tile(channel, 0, rank, index, CONFIG), targets[rank], 0, tile, CONFIG
                    )
                    for rank in CONFIG.each_rank
                ]
            else:
                values = [tiles.load(source, 0, tile, CONFIG) for source in sources]
            for rank in tl.static_range(len(values)):
                tiles.store(targets[rank], 0, tile, values[rank], CONFIG)
    if offsets is not None:
        channel = channels.barrier(channel)

    filled = tl.sum(received, 0)
    tail = tiles.single_chunk(out + filled * width, (capacity - filled) * width, CONFIG.block_cols)
    if channels.end(channel):
        for tile in range(program, tl.cdiv(tail.count, TILE), programs):
            tiles.store(tail, 0, tile, tl.cast(0, tl.int32), CONFIG)
    else:
        tiles.poison(out, capacity * width, tl.arange(0, 8192))
