"""The dense collectives. Arguments are in elements: `chunk` is what one rank receives from another."""

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.rounds import Rounds, Source
from narrowgauge.comm.kernels.tiles import Chunks


@triton.jit
def _split(pointer: tl.tensor, chunk: tl.tensor, run: tl.tensor, CONFIG: tl.constexpr) -> Chunks:
    return Chunks(
        pointer, chunk if run is None else run, chunk, 0, () if run is None else (run,), CONFIG.block_cols
    )


@triton.jit(do_not_specialize=["tag", "tile_count", "round_length"])
def portable_gather(
    x: tl.tensor,
    out: tl.tensor,
    chunk: tl.tensor,
    x_run: tl.tensor,
    out_run: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`all_gather`, or with a chunk for each rank `all_to_all`."""
    channel = channels.begin(state, tag)
    source = Source(_split(x, chunk, x_run, CONFIG), offsets, None)
    target = _split(out, chunk, out_run, CONFIG)
    for first in range(tl.program_id(0) * round_length, tile_count, tl.num_programs(0) * round_length):
        end = tl.minimum(first + round_length, tile_count)
        # Ranks that read the same tiles must keep together, to find them in L2.
        if offsets is None or CONFIG.chunks == 1 or first < tl.num_programs(0) * round_length:
            channel = rounds.publish(channel, source, first, end, CONFIG)
        for tile in range(first, end):
            values = [rounds.fetch(channel, source, rank, first, tile, CONFIG) for rank in CONFIG.each_rank]
            for rank in tl.static_range(len(values)):
                tiles.store(target, rank, tile, values[rank], CONFIG)
    if offsets is not None:
        channel = channels.barrier(channel)
    rounds.close(channel, out, tl.cast(chunk, tl.int64) * CONFIG.ranks)


@triton.jit(do_not_specialize=["root", "tag", "tile_count", "round_length"])
def portable_reduce(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_run: tl.tensor,
    root: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`all_reduce`, `reduce_scatter`, or with a root `broadcast`. `out` has `count` elements."""
    if CONFIG.two_shot:
        chunks = rounds.two_shot_chunks(x, count, CONFIG.block_cols, tile_count, CONFIG)
        target = rounds.two_shot_chunks(out, count, CONFIG.block_cols, tile_count, CONFIG)
    else:
        chunks, target = _split(x, count, x_run, CONFIG), tiles.single_chunk(out, count, CONFIG.block_cols)
    channel, source = channels.begin(state, tag), Source(chunks, offsets, root)
    channel = rounds.reduce(channel, source, Rounds(tile_count, round_length), target, tiles.store, CONFIG)
    rounds.close(channel, out, count)


@triton.jit(do_not_specialize=["tag"])
def portable_barrier(out: tl.tensor, count: tl.tensor, state: tl.tensor, tag: tl.int64) -> None:
    rounds.close(channels.barrier(channels.begin(state, tag)), out, count)
