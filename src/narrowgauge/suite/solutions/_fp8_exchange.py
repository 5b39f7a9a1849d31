"""Delayed scaling in two kernels: one finds the largest magnitude, and one casts, exchanges and decodes."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.calls import OWN_KERNEL
from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Chunks
from narrowgauge.comm.symmetric import heuristics
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core import elements
from narrowgauge.core.formats import ceil_div
from narrowgauge.fused import staging
from narrowgauge.runtime.launch import Launch, launch

# A program's step through the tensor, and the most programs, each of which leaves one amax.
_STRETCH, _PEAKS = tl.constexpr(8192), tl.constexpr(1024)


@triton.jit
def portable_find_peaks(x: tl.tensor, peaks: tl.tensor, count: tl.tensor) -> None:
    largest = tl.zeros((_STRETCH,), tl.int32)
    for stretch in range(tl.program_id(0), tl.cdiv(tl.cast(count, tl.int64), _STRETCH), tl.num_programs(0)):
        index = tl.cast(stretch, tl.int64) * _STRETCH + tl.arange(0, _STRETCH)
        values = tl.load(x + index, index < count, other=0).to(tl.float32)
        largest = tl.maximum(largest, elements.magnitude_bits(values))
    tl.store(peaks + tl.program_id(0), tl.max(largest, 0))


@triton.jit
def _advance(
    peaks: tl.tensor, peak_count: tl.tensor, history: tl.tensor, new_history: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """The scale. Every block works it out, and the first writes the history."""
    lane = tl.arange(0, _PEAKS)
    peak = tl.max(tl.load(peaks + lane, lane < peak_count, other=0), 0).to(tl.float32, bitcast=True)
    largest = tl.zeros((_PEAKS,), tl.int32)
    for start in range(0, length, _PEAKS):
        index = start + lane
        kept = tl.load(history + index + 1, index + 1 < length, other=0).to(tl.float32)
        entries = tl.where(index + 1 == length, peak, kept).to(history.dtype.element_ty)
        tl.store(new_history + index, entries, (index < length) & (tl.program_id(0) == 0))
        largest = tl.maximum(largest, elements.magnitude_bits(entries.to(tl.float32)))
    amax = tl.max(largest, 0).to(tl.float32, bitcast=True)
    return tl.div_rn(tl.where(amax < 1e-12, 1e-12, amax), 448.0)


@triton.jit
def _scale_on(channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor) -> tl.tensor:
    return channels.buffer(channel.state, channel.step + AHEAD, rank).to(tl.pointer_type(tl.float32))


@triton.jit
def _encode(values: tl.tensor, scale: tl.tensor, inverse: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The product, corrected once, falls on the quotient's side of a tie in far fewer instructions."""
    x = values.to(tl.float32)
    quotient = x * inverse
    return elements.encode(tl.fma(tl.fma(-scale, quotient, x), inverse, quotient), "e4m3", CONFIG.native)


@triton.jit
def _publish_codes(
    channel: Channel,
    source: Chunks,
    codes: Chunks,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    inverse: tl.tensor,
    CONFIG: tl.constexpr,
) -> Channel:
    """As `rounds.publish`, whose wires have a scale for each row, but with one scale for all."""
    BATCH: tl.constexpr = CONFIG.ranks // CONFIG.chunks
    for start in range(first, end, BATCH):
        coords = [rounds._chunk_and_tile(index, start, end, CONFIG) for index in CONFIG.each_rank]
        loaded = [tiles.load_once(source, coord[0], coord[1], CONFIG) for coord in coords]
        for index in tl.static_range(len(loaded)):
            chunk, tile = coords[index]
            own = rounds.staged_tile(channel, 1, channel.rank, (tile - first) * CONFIG.chunks + chunk, CONFIG)
            tiles.store_staged(
                own, codes, chunk, tile, _encode(loaded[index], scale, inverse, CONFIG), CONFIG
            )
    return channels.barrier(channel)


@triton.jit
def _exchange(
    channel: Channel,
    source: Chunks,
    target: Chunks,
    scale: tl.tensor,
    schedule: Rounds,
    CONFIG: tl.constexpr,
) -> Channel:
    """With a chunk for each rank, what arrives is averaged; otherwise it is concatenated."""
    tl.store(_scale_on(channel, 1, channel.rank), scale)
    channel = channels.barrier(channel)
    scales = [tl.load(_scale_on(channel, 0, rank)) for rank in CONFIG.each_rank]
    inverse, codes = tl.div_rn(1.0, scale), tiles.rebase(source, source.pointer.to(tl.pointer_type(tl.uint8)))
    for first in range(
        tl.program_id(0) * schedule.length, schedule.tiles, tl.num_programs(0) * schedule.length
    ):
        end = tl.minimum(first + schedule.length, schedule.tiles)
        channel = _publish_codes(channel, source, codes, first, end, scale, inverse, CONFIG)
        for tile in range(first, end):
            published = rounds.Source(codes, None, None)
            fetched = [
                rounds.fetch(channel, published, rank, first, tile, CONFIG) for rank in CONFIG.each_rank
            ]
            acc = tl.zeros(fetched[0].shape, tl.float32)
            for rank in tl.static_range(len(fetched)):
                values = elements.decode(fetched[rank], "e4m3", CONFIG.native) * scales[rank]
                if CONFIG.chunks > 1:
                    acc += values
                else:
                    tiles.store(target, rank, tile, values, CONFIG)
            if CONFIG.chunks > 1:
                tiles.store(target, 0, tile, acc * (1 / CONFIG.ranks), CONFIG)
    return channel


@triton.jit(do_not_specialize=["peak_count", "length", "tag", "tile_count", "round_length"])
def portable_fp8_exchange(
    x: tl.tensor,
    out: tl.tensor,
    chunk: tl.tensor,
    peaks: tl.tensor,
    peak_count: tl.tensor,
    history: tl.tensor,
    new_history: tl.tensor,
    length: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    scale = _advance(peaks, peak_count, history, new_history, length)
    source = Chunks(x, chunk, chunk, 0, (), CONFIG.block_cols)
    channel, schedule = channels.begin(state, tag), Rounds(tile_count, round_length)
    channel = _exchange(channel, source, tiles.rebase(source, out), scale, schedule, CONFIG)
    if not channels.end(channel):
        tiles.poison(out, tl.cast(chunk, tl.int64) * (CONFIG.ranks // CONFIG.chunks), tl.arange(0, 8192))
        tiles.poison(new_history, length, tl.arange(0, 8192))


def exchange(transport: Symmetric, x: Tensor, history: Tensor, *, reduces: bool) -> tuple[Tensor, Tensor]:
    """A reduce-scatter that averages, or an all-gather; and the new history."""
    ranks, x = transport.workspace.ranks, x.contiguous()
    if reduces and len(x) % ranks:
        raise ValueError(f"the {ranks} ranks must divide the gradients' length; got {len(x)}")
    chunk = len(x) // ranks if reduces else len(x)
    out, new_history = x.new_empty(chunk if reduces else ranks * chunk), history.new_empty(history.shape)
    peaks = x.new_empty(min(ceil_div(len(x), _STRETCH.value), _PEAKS.value), dtype=torch.int32)
    launch(x.device, Launch(portable_find_peaks, len(peaks), (x, peaks, len(x)), warps=8))
    wide = heuristics.choose_config(
        ranks, x.itemsize, scatters=reduces, native=elements.writes_fp8(x.device), is_aligned=chunk % 16 == 0
    )
    config = dataclasses.replace(wide, tile_bytes=wide.block_rows * wide.block_cols)
    arguments = (x, out, chunk, peaks, len(peaks), history.contiguous(), new_history, len(history))
    tag = transport.make_tag(OWN_KERNEL, x.dtype, "delayed scaling", reduces, len(x))
    staging.launch(
        transport, portable_fp8_exchange, arguments, tag, ceil_div(chunk, config.block_cols), config
    )
    return out, new_history
