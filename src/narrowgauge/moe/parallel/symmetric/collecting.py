"""The combine kernel. An owner adds up a token's rows, and its home the owners' sums, in rank order."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.moe.parallel.symmetric import notices
from narrowgauge.moe.parallel.symmetric.notices import Notice


class Rows(NamedTuple):
    """The parts point to the launch's first column."""

    parts: tl.tuple
    weights: tl.tuple  # empty, or one pointer
    capacity: tl.tensor
    span: tl.tensor
    width: tl.tensor


@triton.jit
def _fetch_row(
    rows: Rows, notice: Notice, index: tl.tensor, count: tl.tensor, column: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    token = tl.arange(0, METHOD.tokens)[:, None]
    row, exists = notices.row_of(notice, token, index, count, rows.capacity, METHOD)
    offset, inside = row * rows.width + column, exists & (column < rows.span)
    values = [tl.load(part + offset, inside, other=0, eviction_policy="evict_first") for part in rows.parts]
    return values, [tl.load(weights + row, exists, other=0) for weights in rows.weights]


@triton.jit
def _sum_for(channel: Channel, notice: Notice, rows: Rows, METHOD: tl.constexpr) -> None:
    token = tl.arange(0, METHOD.tokens)[:, None]
    own = notices.staged(channel, 1, channel.rank, METHOD).to(rows.parts[0].dtype)
    count = notices.count_rows(notice, token)
    for start in range(0, tl.where(notice.most_rows > 0, rows.span, 0), METHOD.line):
        column = start + tl.arange(0, METHOD.line)[None, :]
        total = tl.full([METHOD.tokens, METHOD.line], 0, tl.float32)
        for first in range(0, notice.most_rows, METHOD.rows_in_flight):
            batch = [
                _fetch_row(rows, notice, first + i, count, column, METHOD) for i in METHOD.each_in_flight
            ]
            for index in tl.static_range(len(batch)):
                values, weights = batch[index]
                for part in tl.static_range(len(values)):
                    total += values[part].to(tl.float32) * (weights[0] if len(weights) > 0 else 1.0)
        targets = own + (notice.home * METHOD.tokens + token) * rows.span + column
        tl.store(targets, total.to(own.dtype.element_ty), (count > 0) & (column < rows.span))


@triton.jit
def _sum_owners(
    channel: Channel, places: tl.tensor, out: tl.tensor, tokens: tl.tensor, rows: Rows, METHOD: tl.constexpr
) -> None:
    """`places` and `out` point to the round's first token."""
    token = tl.arange(0, METHOD.tokens)[:, None]
    owners = tl.full([METHOD.tokens, 1], 0, tl.int32)
    for slot in tl.static_range(tl.constexpr(METHOD.slots)):
        place = tl.load(places + token * METHOD.slots + slot, token < tokens, other=-1)
        owners |= tl.where(place < 0, 0, (owners * 0 + 1) << (place >> notices.ROW_BITS & 7))
    for start in range(0, tl.where(tokens > 0, rows.span, 0), METHOD.line):
        column = start + tl.arange(0, METHOD.line)[None, :]
        offset = (channel.rank * METHOD.tokens + token) * rows.span + column
        total = tl.full([METHOD.tokens, METHOD.line], 0, tl.float32)
        for first in range(0, channel.size, 2):
            for owner in tl.static_range(2):
                theirs = notices.staged(channel, 0, first + owner, METHOD).to(rows.parts[0].dtype)
                has_sum = (owners >> first + owner & 1 != 0) & (column < rows.span)
                total += tl.load(theirs + offset, has_sum, other=0).to(tl.float32)
        inside = (token < tokens) & (column < rows.span)
        values = total.to(out.dtype.element_ty)
        tl.store(out + token * rows.width + column, values, inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["row_weights", "places", "tokens", "capacity", "tag"])
def portable_collect(
    part: tl.tensor,
    second_part: tl.tensor,
    row_weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    first_column: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    METHOD: tl.constexpr,
) -> None:
    """A round's barrier also carries the next round's notices."""
    parts = (
        (part + first_column,) if second_part is None else (part + first_column, second_part + first_column)
    )
    rows = Rows(parts, () if row_weights is None else (row_weights,), capacity, span, width)
    start, stride = tl.program_id(0) * METHOD.tokens, tl.num_programs(0) * METHOD.tokens
    channel, words = notices.meet(channels.begin(state, tag), places, start, tokens, METHOD)
    first = start
    while first < notices.most_tokens(words):
        for home in range(channel.size):
            _sum_for(channel, notices.read(channel, words, home, first, METHOD), rows, METHOD)
        channel, words = notices.meet(channel, places, first + stride, tokens, METHOD)
        corner = out + first.to(tl.int64) * width + first_column
        _sum_owners(channel, places + first * METHOD.slots, corner, tokens - first, rows, METHOD)
        first += stride
    rounds.close(channel, out, tl.cast(tokens, tl.int64) * width)
