"""Routing metadata: in each round, a source rank sends every expert rank its tokens' destination rows.

A slot's destination is `expert_rank << ROW_BITS | row`, or -1. Say top_k is 2, and a round has four tokens:

    token   destinations (rank, row)
    0       (1, 5)  (1, 9)
    1       (0, 2)  (1, 6)
    2       (0, 3)  -1
    3       (1, 7)  (0, 8)

Then the source rank writes these int32 routes to its part of rank 1's buffer, leaving each `.` unwritten:

    token          0  1  2  3
    count of rows  2  1  0  1
    first row      5  6  .  7
    second row     9  .  .  .

`tiles.py` describes the rest of the buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.kernels import channels
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.moe.parallel.symmetric import tiles

ROW_BITS, _RANKS = tl.constexpr(tiles.ROW_BITS), tl.constexpr(layout.MAX_RANKS)
_ROW_MASK = tl.constexpr(2**tiles.ROW_BITS - 1)
# A rank's header word is `tokens << 16 | max_rows`: all its tokens, and the largest count in its routes.
_COUNT_BITS, _COUNT_MASK = tl.constexpr(16), tl.constexpr(2**16 - 1)


class Routes(NamedTuple):
    source: tl.tensor
    words: tl.tensor
    tokens: tl.tensor  # that the source rank has from this round on
    max_rows: tl.tensor


@triton.jit
def exchange(
    channel: Channel, destinations: tl.tensor, first: tl.tensor, tokens: tl.tensor, CONFIG: tl.constexpr
) -> tuple[Channel, tl.tensor]:
    """Send the routes of the round that starts at token `first`. Returns every rank's header word."""
    expert_rank, token = tl.arange(0, _RANKS), tl.arange(0, CONFIG.tokens)[None, :, None]
    slot = tl.arange(0, CONFIG.block_top_k)[None, None, :]
    exists = (first + token < tokens) & (slot < CONFIG.top_k)
    destination = tl.load(destinations + (first + token) * CONFIG.top_k + slot, exists, other=-1)
    is_theirs = (destination >> ROW_BITS == expert_rank[:, None, None]).to(tl.int32)
    counts = tl.sum(is_theirs, 2, keep_dims=True)
    pointers = _locate(channel, 1, expert_rank, channel.rank, CONFIG)[:, None, None] + token
    tl.store(pointers, counts, (expert_rank[:, None, None] < channel.size) & (first + token < tokens))
    tl.store(pointers + tl.cumsum(is_theirs, 2) * CONFIG.tokens, destination & _ROW_MASK, is_theirs != 0)
    channels.send_words(channel, tl.cast(tokens, tl.int64) << _COUNT_BITS | tl.max(tl.max(counts, 2), 1))
    channel = channels.barrier(channel)
    return channel, channels.received_words(channel)


@triton.jit
def max_tokens(words: tl.tensor) -> tl.tensor:
    return tl.max(words >> _COUNT_BITS, 0).to(tl.int32)


@triton.jit
def read(
    channel: Channel, words: tl.tensor, source: tl.tensor, first: tl.tensor, CONFIG: tl.constexpr
) -> Routes:
    """One source rank's routes, given the header words. They are warp-uniform, so they can bound a loop."""
    word = tl.max(tl.where(channel.lanes == source, words, 0), 0)
    max_rows = tl.minimum((word & _COUNT_MASK).to(tl.int32), CONFIG.top_k)
    tokens = (word >> _COUNT_BITS).to(tl.int32) - first
    return Routes(source, _locate(channel, 0, channel.rank, source, CONFIG), tokens, max_rows)


@triton.jit
def read_each(channel: Channel, sources: tl.tensor, first: tl.tensor, CONFIG: tl.constexpr) -> Routes:
    """A source rank's routes for each tile row, by plain loads. After a fault, warps may disagree."""
    heads = channels.buffer(channel.state, channel.step, channel.rank).to(channel.state.dtype)
    tokens = (tl.load(heads + sources, sources < channel.size, other=0) >> _COUNT_BITS).to(tl.int32) - first
    words = _locate(channel, 0, channel.rank, sources, CONFIG)
    return Routes(sources, words, tokens, tl.cast(CONFIG.top_k, tl.int32))


@triton.jit
def count_rows(routes: Routes, token: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(routes.words + token, token < routes.tokens, other=0), routes.max_rows)


@triton.jit
def row_of(
    routes: Routes,
    token: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's row number `index`, and whether it has one. After a fault, routes may be garbage."""
    row = tl.load(routes.words + (index + 1) * CONFIG.tokens + token, index < count, other=-1)
    return row.to(tl.int64), (row >= 0) & (row < capacity)


@triton.jit
def payload(channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The bytes after the metadata, in the buffer of the last barrier, or with AHEAD of the next."""
    return channels.buffer(channel.state, channel.step + AHEAD, rank) + CONFIG.header_bytes


@triton.jit
def _locate(
    channel: Channel, AHEAD: tl.constexpr, expert_rank: tl.tensor, source: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    first = channels.buffer(channel.state, channel.step + AHEAD, expert_rank) + 8 * _RANKS
    return first.to(tl.pointer_type(tl.int32)) + source * CONFIG.route_words
