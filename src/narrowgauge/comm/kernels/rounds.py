"""The rounds that dense collectives are made of: publish some tiles, barrier, and fetch the peers' tiles.

Publishing stages the tiles in this rank's buffer. A symmetric input needs no staging: peers read it in place,
and a final barrier tells its rank that they have finished.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.kernels.tiles import Chunks


class Source(NamedTuple):
    chunks: Chunks
    offsets: tl.tensor  # to each rank's tensor if it is symmetric, or else None
    root: tl.tensor  # the only rank that publishes anything, or None


class Rounds(NamedTuple):
    tiles: tl.tensor  # in a chunk; at least one, so that even an empty call has a barrier
    length: tl.tensor  # tiles in a block's round


@triton.jit
def staged_tile(
    channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor, index: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Tile `index` of `rank`'s buffer: that of the last barrier, or with AHEAD of the next."""
    return channels.buffer(channel.state, channel.step + AHEAD, rank) + index * CONFIG.tile_bytes


@triton.jit
def _chunk_and_tile(
    INDEX: tl.constexpr, start: tl.tensor, end: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Past the end the last tile repeats, which does no harm."""
    return (INDEX, start) if CONFIG.chunks > 1 else (0, tl.minimum(start + INDEX, end - 1))


@triton.jit
def publish(
    channel: Channel, source: Source, first: tl.tensor, end: tl.tensor, CONFIG: tl.constexpr
) -> Channel:
    if source.offsets is None:
        if source.root is not None:
            end = tl.where(channel.rank == source.root, end, first)
        # With a single chunk, batch as many tiles as there would otherwise be chunks.
        BATCH: tl.constexpr = CONFIG.ranks // CONFIG.chunks
        for start in range(first, end, BATCH):
            coords = [_chunk_and_tile(index, start, end, CONFIG) for index in CONFIG.each_rank]
            # All loads come first, since none may move past a store.
            values = [tiles.load_once(source.chunks, coord[0], coord[1], CONFIG) for coord in coords]
            for index in tl.static_range(len(values)):
                chunk, tile = coords[index]
                own = staged_tile(channel, 1, channel.rank, (tile - first) * CONFIG.chunks + chunk, CONFIG)
                tiles.store_staged(own, source.chunks, chunk, tile, values[index], CONFIG)
    return channels.barrier(channel)


@triton.jit
def fetch(
    channel: Channel, source: Source, rank: tl.tensor, first: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The tile that `rank` published for this one."""
    chunk = channel.rank if CONFIG.chunks > 1 else 0
    if source.offsets is None:
        theirs = staged_tile(channel, 0, rank, (tile - first) * CONFIG.chunks + chunk, CONFIG)
        values = tiles.load_staged(theirs, source.chunks, chunk, tile, CONFIG)
    else:
        pointer = channels.on_rank(source.chunks.pointer, source.offsets, rank)
        if CONFIG.chunks > 1:
            values = tiles.load_once(tiles.rebase(source.chunks, pointer), chunk, tile, CONFIG)
        else:
            values = tiles.load(tiles.rebase(source.chunks, pointer), chunk, tile, CONFIG)
    return values


@triton.jit
def _reduce_tile(
    channel: Channel, source: Source, first: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """In rank order, and in at least float32."""
    values = [fetch(channel, source, rank, first, tile, CONFIG) for rank in CONFIG.each_rank]
    acc = values[0].to(tl.float32) if values[0].dtype.primitive_bitwidth == 16 else values[0]
    for rank in tl.static_range(1, len(values)):
        if CONFIG.op == "max":
            acc = tl.where((acc > values[rank]) | (acc != acc), acc, values[rank])
        elif CONFIG.op == "min":
            acc = tl.where((acc < values[rank]) | (acc != acc), acc, values[rank])
        else:
            acc += values[rank]
    if CONFIG.op == "avg":
        acc = acc / CONFIG.ranks if acc.dtype.is_fp64() else tl.div_rn(acc, CONFIG.ranks * 1.0)
    return acc


@triton.jit
def _emit(
    channel: Channel,
    source: Source,
    first: tl.tensor,
    tile: tl.tensor,
    acc: tl.tensor,
    target: tl.tuple,
    EPILOGUE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if CONFIG.two_shot:
        own = staged_tile(channel, 1, channel.rank, tile - first, CONFIG)
        tiles.store_staged(own, source.chunks, channel.rank, tile, acc, CONFIG)
    else:
        EPILOGUE(target, 0, tile, acc, CONFIG)


@triton.jit
def gather_results(
    channel: Channel,
    chunks: Chunks,
    first: tl.tensor,
    end: tl.tensor,
    target: tl.tuple,
    EPILOGUE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Channel:
    """Two-shot's all-gather: after a barrier, pass every rank's staged result tiles to `EPILOGUE`."""
    channel = channels.barrier(channel)
    for tile in range(first, end):
        staged = [staged_tile(channel, 0, rank, tile - first, CONFIG) for rank in CONFIG.each_rank]
        values = [tiles.load_staged(staged[rank], chunks, rank, tile, CONFIG) for rank in CONFIG.each_rank]
        for rank in tl.static_range(len(values)):
            EPILOGUE(target, rank, tile, values[rank], CONFIG)
    return channel


@triton.jit
def reduce(
    channel: Channel,
    source: Source,
    rounds: Rounds,
    target: tl.tuple,
    EPILOGUE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Channel:
    """Pass each tile of the result to `EPILOGUE`, which is called like `tiles.store`.

    In one-shot, every rank reduces everything. In two-shot, it reduces its own chunk and gathers the rest.
    """
    for first in range(tl.program_id(0) * rounds.length, rounds.tiles, tl.num_programs(0) * rounds.length):
        end = tl.minimum(first + rounds.length, rounds.tiles)
        if source.offsets is None or first < tl.num_programs(0) * rounds.length:
            channel = publish(channel, source, first, end, CONFIG)
        if source.root is None:
            for tile in range(first, end):
                acc = _reduce_tile(channel, source, first, tile, CONFIG)
                _emit(channel, source, first, tile, acc, target, EPILOGUE, CONFIG)
        else:
            for start in range(first, end, CONFIG.ranks):
                batch = [tl.minimum(start + index, end - 1) for index in CONFIG.each_rank]
                copies = [fetch(channel, source, source.root, first, each, CONFIG) for each in batch]
                for index in tl.static_range(len(batch)):
                    _emit(channel, source, first, batch[index], copies[index], target, EPILOGUE, CONFIG)
        if CONFIG.two_shot:
            channel = gather_results(channel, source.chunks, first, end, target, EPILOGUE, CONFIG)
    if source.offsets is not None and not CONFIG.two_shot:
        channel = channels.barrier(channel)
    return channel


@triton.jit
def close(channel: Channel, out: tl.tensor, count: tl.tensor) -> None:
    if not channels.end(channel):
        tiles.poison(out, count, tl.arange(0, 8192))


@triton.jit
def two_shot_chunks(
    pointer: tl.tensor, count: tl.tensor, width: tl.tensor, tile_count: tl.tensor, CONFIG: tl.constexpr
) -> Chunks:
    """Each rank's chunk has the same number of tiles, and the tensor may end in any of them."""
    share = tl.cast(tile_count, tl.int64) * CONFIG.block_rows * width
    return Chunks(pointer, share, count, share, (), width)
