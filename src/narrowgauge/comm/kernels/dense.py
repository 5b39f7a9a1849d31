"""The dense collectives. Arguments are in elements: `piece` is what one rank receives from another."""

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.rounds import Rounds, Source
from narrowgauge.comm.kernels.tiles import Pieces


@triton.jit
def _cut(pointer: tl.tensor, piece: tl.tensor, run: tl.tensor, METHOD: tl.constexpr) -> Pieces:
    return Pieces(
        pointer, piece if run is None else run, piece, 0, () if run is None else (run,), METHOD.width
    )


@triton.jit(do_not_specialize=["tag", "tile_count", "round_length"])
def portable_gather(
    x: tl.tensor,
    out: tl.tensor,
    piece: tl.tensor,
    x_run: tl.tensor,
    out_run: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """`all_gather`, or with a piece for each rank `all_to_all`."""
    channel = channels.begin(state, tag)
    source, target = Source(_cut(x, piece, x_run, METHOD), offsets, None), _cut(out, piece, out_run, METHOD)
    for first in range(tl.program_id(0) * round_length, tile_count, tl.num_programs(0) * round_length):
        end = tl.minimum(first + round_length, tile_count)
        # Ranks that read the same tiles must keep together, to find them in L2.
        if offsets is None or METHOD.pieces == 1 or first < tl.num_programs(0) * round_length:
            channel = rounds.offer(channel, source, first, end, METHOD)
        for tile in range(first, end):
            values = [rounds.fetch(channel, source, rank, first, tile, METHOD) for rank in METHOD.each_rank]
            for rank in tl.static_range(len(values)):
                tiles.store(target, rank, tile, values[rank], METHOD)
    if offsets is not None:
        channel = channels.barrier(channel)
    rounds.close(channel, out, tl.cast(piece, tl.int64) * METHOD.ranks)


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
    METHOD: tl.constexpr,
) -> None:
    """`all_reduce`, `reduce_scatter`, or with a root `broadcast`. `out` has `count` elements."""
    if METHOD.two_shots:
        pieces = rounds.shares(x, count, METHOD.width, tile_count, METHOD)
        target = rounds.shares(out, count, METHOD.width, tile_count, METHOD)
    else:
        pieces, target = _cut(x, count, x_run, METHOD), tiles.whole(out, count, METHOD.width)
    channel, source = channels.begin(state, tag), Source(pieces, offsets, root)
    channel = rounds.reduce(channel, source, Rounds(tile_count, round_length), target, tiles.store, METHOD)
    rounds.close(channel, out, count)


@triton.jit(do_not_specialize=["tag"])
def portable_barrier(out: tl.tensor, count: tl.tensor, state: tl.tensor, tag: tl.int64) -> None:
    rounds.close(channels.barrier(channels.begin(state, tag)), out, count)
