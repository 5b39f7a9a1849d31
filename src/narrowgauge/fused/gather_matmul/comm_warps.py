"""The communication warps of all-gather + GEMM, and the producer's wait for the rows that they fetch.

In a round, each fetching block copies its part of the next rows of every shard, then increments the round's
counter. Before a tile, the producer waits until all of them have counted the round that holds its last row.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.fused.wave_sync import wait_for_wave
from narrowgauge.gemm.schedule import TileCoord


class Gather(NamedTuple):
    """Sizes are in 32-bit words."""

    shard: gl.tensor
    gathered: gl.tensor
    counters: gl.tensor
    rows: gl.tensor  # of one shard
    row_length: gl.tensor
    blocks: gl.tensor  # that fetch: the first ones
    fetch_words: gl.tensor  # of one shard, for one block in one round
    state: gl.tensor
    offsets: gl.tensor  # to each rank's shard if it is symmetric, or else None
    tag: gl.tensor


@gluon.jit
def _lanes(COUNT: gl.constexpr, VECTOR: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([VECTOR], [32], [gl.num_warps()], [0]))


@gluon.jit
def _copy(target: gl.tensor, source: gl.tensor, count: gl.tensor, COPY_WORDS: gl.constexpr) -> None:
    index = _lanes(COPY_WORDS, 4)
    for offset in range(0, count, COPY_WORDS):
        mask = index < gl.multiple_of(count - offset, 4)
        gl.store(target + offset + index, gl.load(source + offset + index, mask), mask)


@gluon.jit
def fetch(gather: Gather, IS_FIRST: gl.constexpr, COPY_WORDS: gl.constexpr) -> None:
    """The first round, or else all the others. CHUNK words are in registers at a time."""
    if gl.program_id(0) < gather.blocks:
        _fetch(gather, IS_FIRST, COPY_WORDS)


@gluon.jit
def _fetch(gather: Gather, IS_FIRST: gl.constexpr, COPY_WORDS: gl.constexpr) -> None:
    channel = channels.begin_with(gather.state, gather.tag, _lanes(channels.LANES, 1))
    size, stride = gather.rows.to(gl.int64) * gather.row_length, gather.blocks * gather.fetch_words
    for round_index in range(0 if IS_FIRST else 1, 1 if IS_FIRST else gl.cdiv(size, stride).to(gl.int32)):
        start = gl.cast(round_index, gl.int64) * stride + gl.program_id(0) * gather.fetch_words
        count = gl.maximum(gl.minimum(size - start, gather.fetch_words), 0).to(gl.int32)
        if gather.offsets is None:
            own = channels.buffer(gather.state, channel.step + 1, channel.rank).to(gather.shard.dtype)
            _copy(own, gather.shard + start, count, COPY_WORDS)
        if IS_FIRST or gather.offsets is None:
            channel = channels.barrier(channel)
        for index in range(channel.size):
            # Blocks start at different peers, so that all links are busy.
            peer = (gl.program_id(0) + index) % channel.size
            if gather.offsets is None:
                theirs = channels.buffer(gather.state, channel.step, peer).to(gather.shard.dtype)
            else:
                theirs = channels.on_rank(gather.shard, gather.offsets, peer) + start
            _copy(gather.gathered + peer * size + start, theirs, count, COPY_WORDS)
        channels.sync_threads()
        gl.atomic_add(gather.counters + round_index, 1, sem="release")
    if not IS_FIRST and gather.offsets is not None:
        channel = channels.barrier(channel)
    if not channels.end(channel):
        tiles.poison(gather.gathered, channel.size * size, _lanes(COPY_WORDS, 16))


@gluon.jit
def wait_for_rows(wait_args: gl.tuple, coord: TileCoord) -> None:
    gather, wave = wait_args
    needed = (coord.row_end - coord.row // gather.rows * gather.rows).to(gl.int64) * gather.row_length
    counter = gather.counters + (needed - 1) // (gather.blocks * gather.fetch_words)
    channels.wait_for_count(gather.state, counter, gather.blocks)
    # The rows were written by ordinary stores, and TMA will read them.
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)
    wait_for_wave(wave, coord)


@gluon.jit
def poison_if_faulty(gather: Gather, out: gl.tensor, count: gl.tensor) -> None:
    """Runs after a block's last tile, which may have used rows that never arrived."""
    if channels.has_fault(gather.state):
        tiles.poison(out, count, _lanes(2048, 16))
