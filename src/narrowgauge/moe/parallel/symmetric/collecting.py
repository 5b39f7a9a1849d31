"""The combine kernel. An owner adds up a token's rows, and its home the owners' sums, in rank order."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.moe.parallel.symmetric import notices

_DISCARD = tl.constexpr("discard.global.L2 [$1], 128; mov.b32 $0, 0;")


class Rows(NamedTuple):
    """The parts point to the launch's first column."""

    parts: tl.tuple
    weights: tl.tuple  # empty, or one pointer
    capacity: tl.tensor
    span: tl.tensor
    width: tl.tensor


@triton.jit
def _strips(start: tl.tensor, PASS: tl.constexpr) -> tl.tuple:
    return [start + strip * PASS.line + tl.arange(0, PASS.line)[None, :] for strip in PASS.each_strip]


@triton.jit
def _add(totals: tl.tuple, terms: tl.tuple, weights: tl.tuple, PASS: tl.constexpr) -> tl.tuple:
    """`weights` is empty, or holds one for each line."""
    weight = weights[0] if len(weights) > 0 else 1.0
    return [totals[strip] + terms[strip].to(tl.float32) * weight for strip in PASS.each_strip]


@triton.jit
def _fetch_row(rows: Rows, row: tl.tensor, exists: tl.tensor, columns: tl.tuple) -> tuple[tl.tuple, tl.tuple]:
    starts = [part + row * rows.width for part in rows.parts]
    parts = [
        [
            tl.load(start + column, exists & (column < rows.span), 0, eviction_policy="evict_first")
            for column in columns
        ]
        for start in starts
    ]
    return parts, [tl.load(weights + row, exists, other=0) for weights in rows.weights]


@triton.jit
def _sum_rows(
    channel: Channel, first: tl.tensor, pair: tl.tensor, rows: Rows, METHOD: tl.constexpr, PASS: tl.constexpr
) -> None:
    """For pairs of a home and one of its tokens."""
    homes, token = pair // METHOD.tokens, pair[:, None] % METHOD.tokens
    notice = notices.read_each(channel, homes[:, None], first, METHOD)
    slots = notices.staged(channel, 1, tl.minimum(homes, channel.size - 1), METHOD)
    targets = slots[:, None].to(rows.parts[0].dtype) + (channel.rank * METHOD.tokens + token) * rows.span
    count = notices.count_rows(notice, token)
    most_rows = tl.max(count)
    for start in range(0, tl.where(most_rows > 0, rows.span, 0), PASS.line * PASS.strips):
        columns = _strips(start, PASS)
        totals = [tl.full([PASS.height, PASS.line], 0, tl.float32) for _ in PASS.each_strip]
        for index in range(0, most_rows, PASS.terms):
            found = [
                notices.row_of(notice, token, index + i, count, rows.capacity, METHOD) for i in PASS.each_term
            ]
            # All loads come first, to be in flight together.
            batch = [_fetch_row(rows, each[0], each[1], columns) for each in found]
            for term in tl.static_range(len(batch)):
                for part in tl.static_range(len(rows.parts)):
                    totals = _add(totals, batch[term][0][part], batch[term][1], PASS)
        for strip in tl.static_range(len(totals)):
            inside = (count > 0) & (columns[strip] < rows.span)
            tl.store(targets + columns[strip], totals[strip].to(targets.dtype.element_ty), inside)


@triton.jit
def _fetch_sum(
    channel: Channel,
    owner: tl.tensor,
    owners: tl.tensor,
    token: tl.tensor,
    columns: tl.tuple,
    rows: Rows,
    METHOD: tl.constexpr,
) -> tl.tuple:
    own = notices.staged(channel, 0, channel.rank, METHOD).to(rows.parts[0].dtype)
    start, has_sum = own + (owner * METHOD.tokens + token) * rows.span, owners >> owner & 1 != 0
    return [tl.load(start + column, has_sum & (column < rows.span), other=0) for column in columns]


@triton.jit
def _sum_owners(
    channel: Channel,
    places: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    rows: Rows,
    METHOD: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """`places` and `out` point to the round's first token."""
    owners = token * 0
    for slot in tl.static_range(tl.constexpr(METHOD.slots)):
        place = tl.load(places + token * METHOD.slots + slot, token < tokens, other=-1)
        owners |= (place >= 0).to(tl.int32) << (place >> notices.ROW_BITS & 7)
    for start in range(0, tl.where(tokens > 0, rows.span, 0), PASS.line * PASS.strips):
        columns = _strips(start, PASS)
        totals = [tl.full([PASS.height, PASS.line], 0, tl.float32) for _ in PASS.each_strip]
        sums = [_fetch_sum(channel, owner, owners, token, columns, rows, METHOD) for owner in PASS.each_term]
        for term in tl.static_range(len(sums)):
            totals = _add(totals, sums[term], (), PASS)
        for strip in tl.static_range(len(totals)):
            targets = out + token * rows.width + columns[strip]
            inside = (token < tokens) & (columns[strip] < rows.span)
            tl.store(targets, totals[strip].to(out.dtype.element_ty), inside, eviction_policy="evict_first")


@triton.jit
def _discard_sums(channel: Channel, rows: Rows, METHOD: tl.constexpr) -> None:
    """Or L2 would write them back to memory, where no one reads them."""
    size = channel.size * METHOD.tokens * rows.span * (rows.parts[0].dtype.element_ty.primitive_bitwidth // 8)
    own = notices.staged(channel, 0, channel.rank, METHOD).to(tl.int64)
    tl.debug_barrier()
    for start in range(0, size // 128, 512):
        line = tl.minimum(start + tl.arange(0, 512), size // 128 - 1)
        tl.inline_asm_elementwise(_DISCARD, "=r,l", [own + line * 128], tl.int32, is_pure=False, pack=1)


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
    ROWS: tl.constexpr,
    OWNERS: tl.constexpr,
    DISCARDS: tl.constexpr,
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
        for top in range(0, channel.size * METHOD.tokens, ROWS.height):
            _sum_rows(channel, first, top + tl.arange(0, ROWS.height), rows, METHOD, ROWS)
        channel, words = notices.meet(channel, places, first + stride, tokens, METHOD)
        corner = out + first.to(tl.int64) * width + first_column
        for top in range(0, METHOD.tokens, OWNERS.height):
            token = top + tl.arange(0, OWNERS.height)[:, None]
            _sum_owners(
                channel, places + first * METHOD.slots, corner, token, tokens - first, rows, METHOD, OWNERS
            )
        if DISCARDS:
            _discard_sums(channel, rows, METHOD)
        first += stride
    rounds.close(channel, out, tl.cast(tokens, tl.int64) * width)
