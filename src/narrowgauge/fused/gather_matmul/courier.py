"""Gathering a's rows from inside the product's own kernel, and waiting for them.

In a round, each fetching block takes its share of the next rows of every shard, then adds one to the round's
counter. A tile's loader waits until the counter of its last row has heard from all of them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.fused.pacing import keep_pace
from narrowgauge.gemm.schedule import TileCoord


class Gather(NamedTuple):
    """Sizes are in 32-bit words."""

    shard: gl.tensor
    whole: gl.tensor
    counters: gl.tensor
    rows: gl.tensor  # of one shard
    row_length: gl.tensor
    blocks: gl.tensor  # that fetch: the first ones
    share: gl.tensor  # of one shard, for one block in one round
    state: gl.tensor
    offsets: gl.tensor  # to each rank's shard if it is symmetric, or else None
    tag: gl.tensor


@gluon.jit
def _lanes(COUNT: gl.constexpr, VECTOR: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([VECTOR], [32], [gl.num_warps()], [0]))


@gluon.jit
def _copy(target: gl.tensor, source: gl.tensor, count: gl.tensor, CHUNK: gl.constexpr) -> None:
    index = _lanes(CHUNK, 4)
    for done in range(0, count, CHUNK):
        inside = index < gl.multiple_of(count - done, 4)
        gl.store(target + done + index, gl.load(source + done + index, inside), inside)


@gluon.jit
def fetch(gather: Gather, IS_FIRST: gl.constexpr, CHUNK: gl.constexpr) -> None:
    """The first round, or else all the others. CHUNK words are in registers at a time."""
    if gl.program_id(0) < gather.blocks:
        _fetch(gather, IS_FIRST, CHUNK)


@gluon.jit
def _fetch(gather: Gather, IS_FIRST: gl.constexpr, CHUNK: gl.constexpr) -> None:
    channel = channels.begin_with(gather.state, gather.tag, _lanes(channels.LANES, 1))
    size, stride = gather.rows.to(gl.int64) * gather.row_length, gather.blocks * gather.share
    for turn in range(0 if IS_FIRST else 1, 1 if IS_FIRST else gl.cdiv(size, stride).to(gl.int32)):
        start = gl.cast(turn, gl.int64) * stride + gl.program_id(0) * gather.share
        count = gl.maximum(gl.minimum(size - start, gather.share), 0).to(gl.int32)
        if gather.offsets is None:
            own = channels.slot(gather.state, channel.step + 1, channel.rank).to(gather.shard.dtype)
            _copy(own, gather.shard + start, count, CHUNK)
        if IS_FIRST or gather.offsets is None:
            channel = channels.barrier(channel)
        for index in range(channel.size):
            # Blocks start at different peers, so that all links are busy.
            peer = (gl.program_id(0) + index) % channel.size
            if gather.offsets is None:
                theirs = channels.slot(gather.state, channel.step, peer).to(gather.shard.dtype)
            else:
                theirs = channels.on_rank(gather.shard, gather.offsets, peer) + start
            _copy(gather.whole + peer * size + start, theirs, count, CHUNK)
        channels.gather_threads()
        gl.atomic_add(gather.counters + turn, 1, sem="release")
    if not IS_FIRST and gather.offsets is not None:
        channel = channels.barrier(channel)
    if not channels.end(channel):
        tiles.poison(gather.whole, channel.size * size, _lanes(CHUNK, 16))


@gluon.jit
def await_rows(wait_args: gl.tuple, coord: TileCoord) -> None:
    gather, pace = wait_args
    needed = (coord.row_end - coord.row // gather.rows * gather.rows).to(gl.int64) * gather.row_length
    counter = gather.counters + (needed - 1) // (gather.blocks * gather.share)
    channels.await_count(gather.state, counter, gather.blocks)
    # The rows were written by ordinary stores, and TMA will read them.
    gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)
    keep_pace(pace, coord)


@gluon.jit
def spoil_if_faulty(gather: Gather, out: gl.tensor, count: gl.tensor) -> None:
    """For after a block's last tile, which may have been made of rows that never came."""
    if channels.has_fault(gather.state):
        tiles.poison(out, count, _lanes(2048, 16))
