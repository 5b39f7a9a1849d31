"""All-gather + GEMM on Hopper: the usual GEMMs, with two communication warps that gather a's rows.

In a round, each fetching block copies its part of the next rows of every shard, then increments the round's
counter. Before a tile, the producer waits until all of them have counted the round that holds its last row.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.comm.views import as_flat
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.operand import Operand, as_blockwise
from narrowgauge.fused import heuristics
from narrowgauge.fused.wave_sync import WaveSync, wait_for_wave
from narrowgauge.gemm.hopper import bf16 as bf16_gemm
from narrowgauge.gemm.hopper import fp8 as fp8_gemm
from narrowgauge.gemm.hopper import launchers
from narrowgauge.gemm.hopper.descriptors import empty_addressable, is_addressable, ragged
from narrowgauge.gemm.hopper.epilogue import make_staging
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, CONSUMER_REGISTERS, LAUNCH_REGISTERS, PRODUCER_REGISTERS
from narrowgauge.gemm.schedule import Problem, TileCoord
from narrowgauge.gemm.tiles import hopper_tiles
from narrowgauge.runtime.launch import Launch

_NO, _TOP, _BOTTOM, _ONE_STRIP = map(gl.constexpr, (False, 0, 1, 1))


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
    """The first round, or else all the others. COPY_WORDS words are in registers at a time."""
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


@gluon.jit(
    do_not_specialize=["k", "shards", "rows", "columns", "synced_tiles", "out_count", "fetchers", "tag"]
)
def hopper_gather_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    k: gl.tensor,
    shards: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    synced_tiles: gl.tensor,
    out_start: gl.tensor,
    out_count: gl.int64,
    shard: gl.tensor,
    gathered: gl.tensor,
    counters: gl.tensor,
    row_length: gl.tensor,
    fetchers: gl.tensor,
    fetch_words: gl.tensor,
    state: gl.tensor,
    offsets: gl.tensor,
    tag: gl.int64,
    STAGES: gl.constexpr,
    GROUP_M: gl.constexpr,
) -> None:
    """In FP8 if there are scales. No tile can start before the first round, so all registers go to that."""
    WAIT: gl.constexpr = wait_for_rows
    gather = Gather(
        shard, gathered, counters + 1, rows, row_length, fetchers, fetch_words, state, offsets, tag
    )
    wait_args = (gather, WaveSync(counters, synced_tiles))
    fetch(gather, True, 8192)
    problem = Problem(None, shards, rows, columns)
    if a_scale is None:
        pipeline, staging = bf16_gemm.make_pipeline(a, b, STAGES), make_staging(out)
        work, top, bottom = (pipeline, problem, k), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (bf16_gemm.consumer, (out, top, None, None, None, work, GROUP_M, _NO, _TOP)),
                (bf16_gemm.consumer, (out, bottom, None, None, None, work, GROUP_M, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(4096))),
                (bf16_gemm.producer, (a, b, work, wait_args, WAIT, GROUP_M, _NO, _ONE_STRIP)),
            ],
            [4, 2, 1],
            [184, 136, 136],
        )
    else:
        pipeline, staging = fp8_gemm.make_pipeline(a, b, STAGES), make_staging(out)
        fp8_work, top, bottom = (pipeline, problem), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (fp8_gemm.consumer, (out, top, None, fp8_work, _NO, _TOP)),
                (fp8_gemm.consumer, (out, bottom, None, fp8_work, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(1024))),
                (fp8_gemm.producer, (a, b, a_scale, b_scale, fp8_work, wait_args, WAIT, GROUP_M, _NO)),
            ],
            [4, 2, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    poison_if_faulty(gather, out_start, out_count)


def multiply(
    transport: Symmetric, a: Tensor, b: Tensor | Operand, scales: Tensor | None, out: Tensor, about: Hashable
) -> None:
    """For FP8, `scales` are those of all ranks' rows."""
    space, source, (rows, k), columns = transport.workspace, transport.prepare(a), a.shape, out.shape[1]
    gathered, row_length = a.new_empty((len(out), k)), k * a.itemsize // 4
    target = out if is_addressable(out) else empty_addressable(out)
    if isinstance(b, Tensor):
        operands, b_scale = launchers.bf16_operands(gathered, b), None
    elif scales is not None:
        operands, b_scale = launchers.fp8_operands(as_blockwise(gathered[None], scales[None], 1), b), b.scale
    fetchers = heuristics.count_fetchers(space.blocks)
    fetch_words = heuristics.fetch_words(row_length, space.ranks, space.blocks)
    # One for the wave barrier, then one for each round.
    counters = a.new_zeros(1 + ceil_div(rows * row_length, fetch_words * fetchers), dtype=torch.int32)
    tile_count = space.ranks * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK_N.value)
    words = as_flat(source.tensor, torch.int32), as_flat(gathered, torch.int32)
    tag = transport.make_tag("all_gather_matmul", a.dtype, about, source.identity)
    arguments = (
        *(*operands, ragged(target, columns, target.stride(0), 64, 128), scales, b_scale, k),
        *(space.ranks, rows, columns, heuristics.synced_tiles(tile_count, 4 * row_length)),
        *(target, len(target) * target.stride(0)),
        *(*words, counters, row_length, fetchers, fetch_words),
        *(space.state, source.offsets, tag),
    )
    constants = (hopper_tiles(out.itemsize).stages, heuristics.group_m(space.blocks))
    transport.launch(
        Launch(hopper_gather_gemm, space.blocks, arguments, constants, registers=LAUNCH_REGISTERS)
    )
    if target is not out:
        out.copy_(target)
