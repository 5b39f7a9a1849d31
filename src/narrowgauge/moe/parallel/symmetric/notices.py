"""How a home tells each owner which rows a round's tokens become there. `tiles.py` explains the memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.kernels import channels
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.moe.parallel.symmetric import tiles

ROW_BITS, _RANKS = tl.constexpr(tiles.ROW_BITS), tl.constexpr(layout.MAX_RANKS)
_ROW_MASK = tl.constexpr(2**tiles.ROW_BITS - 1)
# A rank's word is its number of tokens, above the most rows that one of this round's becomes.
_COUNT_BITS, _COUNT_MASK = tl.constexpr(16), tl.constexpr(2**16 - 1)


class Notice(NamedTuple):
    home: tl.tensor
    words: tl.tensor
    tokens: tl.tensor  # that the home has from this round on
    most_rows: tl.tensor


@triton.jit
def meet(
    channel: Channel, places: tl.tensor, first: tl.tensor, tokens: tl.tensor, METHOD: tl.constexpr
) -> tuple[Channel, tl.tensor]:
    """Send the notices of the round that starts at token `first`. Returns every rank's word."""
    owner, token = tl.arange(0, _RANKS), tl.arange(0, METHOD.tokens)[None, :, None]
    slot = tl.arange(0, METHOD.slot_lanes)[None, None, :]
    exists = (first + token < tokens) & (slot < METHOD.slots)
    place = tl.load(places + (first + token) * METHOD.slots + slot, exists, other=-1)
    is_theirs = (place >> ROW_BITS == owner[:, None, None]).to(tl.int32)
    counts = tl.sum(is_theirs, 2, keep_dims=True)
    lines = _locate(channel, 1, owner, channel.rank, METHOD)[:, None, None] + token
    tl.store(lines, counts, (owner[:, None, None] < channel.size) & (first + token < tokens))
    tl.store(lines + tl.cumsum(is_theirs, 2) * METHOD.tokens, place & _ROW_MASK, is_theirs != 0)
    channels.post(channel, tl.cast(tokens, tl.int64) << _COUNT_BITS | tl.max(tl.max(counts, 2), 1))
    channel = channels.barrier(channel)
    return channel, channels.posted(channel)


@triton.jit
def most_tokens(words: tl.tensor) -> tl.tensor:
    return tl.max(words >> _COUNT_BITS, 0).to(tl.int32)


@triton.jit
def read(
    channel: Channel, words: tl.tensor, home: tl.tensor, first: tl.tensor, METHOD: tl.constexpr
) -> Notice:
    """One home's, from the words that `meet` returned. All warps see the same, so it can bound a loop."""
    word = tl.max(tl.where(channel.lanes == home, words, 0), 0)
    most_rows = tl.minimum((word & _COUNT_MASK).to(tl.int32), METHOD.slots)
    tokens = (word >> _COUNT_BITS).to(tl.int32) - first
    return Notice(home, _locate(channel, 0, channel.rank, home, METHOD), tokens, most_rows)


@triton.jit
def read_each(channel: Channel, homes: tl.tensor, first: tl.tensor, METHOD: tl.constexpr) -> Notice:
    """A home's for each line of a tile, by plain loads. After a fault, warps may see different ones."""
    heads = channels.slot(channel.state, channel.step, channel.rank).to(channel.state.dtype)
    tokens = (tl.load(heads + homes, homes < channel.size, other=0) >> _COUNT_BITS).to(tl.int32) - first
    words = _locate(channel, 0, channel.rank, homes, METHOD)
    return Notice(homes, words, tokens, tl.cast(METHOD.slots, tl.int32))


@triton.jit
def count_rows(notice: Notice, token: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(notice.words + token, token < notice.tokens, other=0), notice.most_rows)


@triton.jit
def row_of(
    notice: Notice,
    token: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    METHOD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's row number `index`, and whether it has one. After a fault, a notice may hold anything."""
    row = tl.load(notice.words + (index + 1) * METHOD.tokens + token, index < count, other=-1)
    return row.to(tl.int64), (row >= 0) & (row < capacity)


@triton.jit
def staged(channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """The bytes after the notices, in the slot of the last barrier, or with AHEAD of the next."""
    return channels.slot(channel.state, channel.step + AHEAD, rank) + METHOD.header_bytes


@triton.jit
def _locate(
    channel: Channel, AHEAD: tl.constexpr, owner: tl.tensor, home: tl.tensor, METHOD: tl.constexpr
) -> tl.tensor:
    first = channels.slot(channel.state, channel.step + AHEAD, owner) + 8 * _RANKS
    return first.to(tl.pointer_type(tl.int32)) + home * METHOD.notice_words
