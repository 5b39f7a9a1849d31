"""The rounds that dense collectives are made of: offer some tiles, meet, and fetch the peers' offers.

A symmetric input needs no staging. Peers then read it where it lies, and a last barrier tells its owner
that they have finished.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.kernels.tiles import Pieces


class Source(NamedTuple):
    pieces: Pieces
    offsets: tl.tensor  # to each rank's tensor if it is symmetric, or else None
    root: tl.tensor  # the only rank that has anything to offer, or None


class Rounds(NamedTuple):
    tiles: tl.tensor  # in a piece; at least one, so that ranks meet even over nothing
    length: tl.tensor  # tiles in a block's round


@triton.jit
def cell(
    channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor, index: tl.tensor, METHOD: tl.constexpr
) -> tl.tensor:
    """In the slot of the last barrier, or with AHEAD of the next."""
    return channels.slot(channel.state, channel.step + AHEAD, rank) + index * METHOD.cell_bytes


@triton.jit
def _place(
    INDEX: tl.constexpr, start: tl.tensor, end: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A piece and a tile. Past the end the last tile repeats, which does no harm."""
    return (INDEX, start) if METHOD.pieces > 1 else (0, tl.minimum(start + INDEX, end - 1))


@triton.jit
def offer(
    channel: Channel, source: Source, first: tl.tensor, end: tl.tensor, METHOD: tl.constexpr
) -> Channel:
    if source.offsets is None:
        if source.root is not None:
            end = tl.where(channel.rank == source.root, end, first)
        # A rank with one piece takes as many tiles at a time as it otherwise would pieces.
        BATCH: tl.constexpr = METHOD.ranks // METHOD.pieces
        for start in range(first, end, BATCH):
            places = [_place(index, start, end, METHOD) for index in METHOD.each_rank]
            # All loads come first, since none may move past a store.
            values = [tiles.load_once(source.pieces, place[0], place[1], METHOD) for place in places]
            for index in tl.static_range(len(values)):
                piece, tile = places[index]
                own = cell(channel, 1, channel.rank, (tile - first) * METHOD.pieces + piece, METHOD)
                tiles.put(own, source.pieces, piece, tile, values[index], METHOD)
    return channels.barrier(channel)


@triton.jit
def fetch(
    channel: Channel, source: Source, rank: tl.tensor, first: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr
) -> tl.tensor:
    """What `rank` offers this one."""
    piece = channel.rank if METHOD.pieces > 1 else 0
    if source.offsets is None:
        theirs = cell(channel, 0, rank, (tile - first) * METHOD.pieces + piece, METHOD)
        values = tiles.get(theirs, source.pieces, piece, tile, METHOD)
    else:
        pointer = channels.on_rank(source.pieces.pointer, source.offsets, rank)
        if METHOD.pieces > 1:
            values = tiles.load_once(tiles.alike(source.pieces, pointer), piece, tile, METHOD)
        else:
            values = tiles.load(tiles.alike(source.pieces, pointer), piece, tile, METHOD)
    return values


@triton.jit
def _combine(
    channel: Channel, source: Source, first: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr
) -> tl.tensor:
    """In rank order, and in at least float32."""
    values = [fetch(channel, source, rank, first, tile, METHOD) for rank in METHOD.each_rank]
    total = values[0].to(tl.float32) if values[0].dtype.primitive_bitwidth == 16 else values[0]
    for rank in tl.static_range(1, len(values)):
        if METHOD.op == "max":
            total = tl.where((total > values[rank]) | (total != total), total, values[rank])
        elif METHOD.op == "min":
            total = tl.where((total < values[rank]) | (total != total), total, values[rank])
        else:
            total += values[rank]
    if METHOD.op == "avg":
        total = total / METHOD.ranks if total.dtype.is_fp64() else tl.div_rn(total, METHOD.ranks * 1.0)
    return total


@triton.jit
def _pass_on(
    channel: Channel,
    source: Source,
    first: tl.tensor,
    tile: tl.tensor,
    total: tl.tensor,
    target: tl.tuple,
    FINISH: tl.constexpr,
    METHOD: tl.constexpr,
) -> None:
    if METHOD.two_shots:
        own = cell(channel, 1, channel.rank, tile - first, METHOD)
        tiles.put(own, source.pieces, channel.rank, tile, total, METHOD)
    else:
        FINISH(target, 0, tile, total, METHOD)


@triton.jit
def gather_results(
    channel: Channel,
    pieces: Pieces,
    first: tl.tensor,
    end: tl.tensor,
    target: tl.tuple,
    FINISH: tl.constexpr,
    METHOD: tl.constexpr,
) -> Channel:
    """Each rank has put a round's tiles of its own piece into its cells. Meet, and hand all to `FINISH`."""
    channel = channels.barrier(channel)
    for tile in range(first, end):
        cells = [cell(channel, 0, rank, tile - first, METHOD) for rank in METHOD.each_rank]
        values = [tiles.get(cells[rank], pieces, rank, tile, METHOD) for rank in METHOD.each_rank]
        for rank in tl.static_range(len(values)):
            FINISH(target, rank, tile, values[rank], METHOD)
    return channel


@triton.jit
def reduce(
    channel: Channel,
    source: Source,
    rounds: Rounds,
    target: tl.tuple,
    FINISH: tl.constexpr,
    METHOD: tl.constexpr,
) -> Channel:
    """Hand each tile of the result to `FINISH`, which is called like `tiles.store`.

    With two shots, a rank combines only its own piece, and then gathers the other ranks' results.
    """
    for first in range(tl.program_id(0) * rounds.length, rounds.tiles, tl.num_programs(0) * rounds.length):
        end = tl.minimum(first + rounds.length, rounds.tiles)
        if source.offsets is None or first < tl.num_programs(0) * rounds.length:
            channel = offer(channel, source, first, end, METHOD)
        if source.root is None:
            for tile in range(first, end):
                total = _combine(channel, source, first, tile, METHOD)
                _pass_on(channel, source, first, tile, total, target, FINISH, METHOD)
        else:
            for start in range(first, end, METHOD.ranks):
                batch = [tl.minimum(start + index, end - 1) for index in METHOD.each_rank]
                copies = [fetch(channel, source, source.root, first, each, METHOD) for each in batch]
                for index in tl.static_range(len(batch)):
                    _pass_on(channel, source, first, batch[index], copies[index], target, FINISH, METHOD)
        if METHOD.two_shots:
            channel = gather_results(channel, source.pieces, first, end, target, FINISH, METHOD)
    if source.offsets is not None and not METHOD.two_shots:
        channel = channels.barrier(channel)
    return channel


@triton.jit
def close(channel: Channel, out: tl.tensor, count: tl.tensor) -> None:
    if not channels.end(channel):
        tiles.poison(out, count, tl.arange(0, 8192))


@triton.jit
def shares(
    pointer: tl.tensor, count: tl.tensor, width: tl.tensor, tile_count: tl.tensor, METHOD: tl.constexpr
) -> Pieces:
    """For two shots: each rank has the same number of tiles, and the tensor may end in any of them."""
    share = tl.cast(tile_count, tl.int64) * METHOD.height * width
    return Pieces(pointer, share, count, share, (), width)
