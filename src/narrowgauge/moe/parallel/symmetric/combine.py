"""The combine kernel. An expert rank sums a token's rows, and its source rank those sums, in rank order."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.moe.parallel.symmetric import metadata

_DISCARD = tl.constexpr("discard.global.L2 [$1], 128; mov.b32 $0, 0;")


class Rows(NamedTuple):
    """The parts point to the launch's first column."""

    parts: tl.tuple
    weights: tl.tuple  # empty, or one pointer
    capacity: tl.tensor
    span: tl.tensor
    width: tl.tensor


@triton.jit
def _strips(start: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    return [
        start + strip * TILE.block_cols + tl.arange(0, TILE.block_cols)[None, :] for strip in TILE.each_strip
    ]


@triton.jit
def _add(accs: tl.tuple, terms: tl.tuple, weights: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """`weights` is empty, or holds one for each row of the tile."""
    weight = weights[0] if len(weights) > 0 else 1.0
    return [accs[strip] + terms[strip].to(tl.float32) * weight for strip in TILE.each_strip]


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
    channel: Channel, first: tl.tensor, pair: tl.tensor, rows: Rows, CONFIG: tl.constexpr, TILE: tl.constexpr
) -> None:
    """On the expert rank: sum the local rows of each (source rank, token) pair, and push the sum there."""
    sources, token = pair // CONFIG.tokens, pair[:, None] % CONFIG.tokens
    routes = metadata.read_each(channel, sources[:, None], first, CONFIG)
    buffers = metadata.payload(channel, 1, tl.minimum(sources, channel.size - 1), CONFIG)
    targets = buffers[:, None].to(rows.parts[0].dtype) + (channel.rank * CONFIG.tokens + token) * rows.span
    count = metadata.count_rows(routes, token)
    max_rows = tl.max(count)
    for start in range(0, tl.where(max_rows > 0, rows.span, 0), TILE.block_cols * TILE.strips):
        columns = _strips(start, TILE)
        accs = [tl.full([TILE.block_rows, TILE.block_cols], 0, tl.float32) for _ in TILE.each_strip]
        for index in range(0, max_rows, TILE.terms):
            found = [
                metadata.row_of(routes, token, index + i, count, rows.capacity, CONFIG)
                for i in TILE.each_term
            ]
            # All loads come first, to be in flight together.
            batch = [_fetch_row(rows, each[0], each[1], columns) for each in found]
            for term in tl.static_range(len(batch)):
                for part in tl.static_range(len(rows.parts)):
                    accs = _add(accs, batch[term][0][part], batch[term][1], TILE)
        for strip in tl.static_range(len(accs)):
            mask = (count > 0) & (columns[strip] < rows.span)
            tl.store(targets + columns[strip], accs[strip].to(targets.dtype.element_ty), mask)


@triton.jit
def _fetch_sum(
    channel: Channel,
    expert_rank: tl.tensor,
    expert_ranks: tl.tensor,
    token: tl.tensor,
    columns: tl.tuple,
    rows: Rows,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    own = metadata.payload(channel, 0, channel.rank, CONFIG).to(rows.parts[0].dtype)
    start = own + (expert_rank * CONFIG.tokens + token) * rows.span
    has_sum = expert_ranks >> expert_rank & 1 != 0
    return [tl.load(start + column, has_sum & (column < rows.span), other=0) for column in columns]


@triton.jit
def _sum_ranks(
    channel: Channel,
    destinations: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    rows: Rows,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """On the source rank. `destinations` and `out` point to the round's first token."""
    expert_ranks = token * 0
    for slot in tl.static_range(tl.constexpr(CONFIG.top_k)):
        destination = tl.load(destinations + token * CONFIG.top_k + slot, token < tokens, other=-1)
        expert_ranks |= (destination >= 0).to(tl.int32) << (destination >> metadata.ROW_BITS & 7)
    for start in range(0, tl.where(tokens > 0, rows.span, 0), TILE.block_cols * TILE.strips):
        columns = _strips(start, TILE)
        accs = [tl.full([TILE.block_rows, TILE.block_cols], 0, tl.float32) for _ in TILE.each_strip]
        sums = [
            _fetch_sum(channel, expert_rank, expert_ranks, token, columns, rows, CONFIG)
            for expert_rank in TILE.each_term
        ]
        for term in tl.static_range(len(sums)):
            accs = _add(accs, sums[term], (), TILE)
        for strip in tl.static_range(len(accs)):
            targets = out + token * rows.width + columns[strip]
            mask = (token < tokens) & (columns[strip] < rows.span)
            tl.store(targets, accs[strip].to(out.dtype.element_ty), mask, eviction_policy="evict_first")


@triton.jit
def _discard_sums(channel: Channel, rows: Rows, CONFIG: tl.constexpr) -> None:
    """Drop the partial sums from L2, or it would write them back to HBM, where no one reads them."""
    size = channel.size * CONFIG.tokens * rows.span * (rows.parts[0].dtype.element_ty.primitive_bitwidth // 8)
    own = metadata.payload(channel, 0, channel.rank, CONFIG).to(tl.int64)
    tl.debug_barrier()
    for start in range(0, size // 128, 512):
        line = tl.minimum(start + tl.arange(0, 512), size // 128 - 1)
        tl.inline_asm_elementwise(_DISCARD, "=r,l", [own + line * 128], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["row_weights", "destinations", "tokens", "capacity", "tag"])
def portable_combine(
    part: tl.tensor,
    second_part: tl.tensor,
    row_weights: tl.tensor,
    destinations: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    first_column: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    CONFIG: tl.constexpr,
    ROWS_TILE: tl.constexpr,
    RANKS_TILE: tl.constexpr,
    DISCARDS: tl.constexpr,
) -> None:
    """A round's barrier also carries the next round's routing metadata."""
    parts = (
        (part + first_column,) if second_part is None else (part + first_column, second_part + first_column)
    )
    rows = Rows(parts, () if row_weights is None else (row_weights,), capacity, span, width)
    start, stride = tl.program_id(0) * CONFIG.tokens, tl.num_programs(0) * CONFIG.tokens
    channel, words = metadata.exchange(channels.begin(state, tag), destinations, start, tokens, CONFIG)
    first = start
    while first < metadata.max_tokens(words):
        for top in range(0, channel.size * CONFIG.tokens, ROWS_TILE.block_rows):
            _sum_rows(channel, first, top + tl.arange(0, ROWS_TILE.block_rows), rows, CONFIG, ROWS_TILE)
        channel, words = metadata.exchange(channel, destinations, first + stride, tokens, CONFIG)
        out_tile = out + first.to(tl.int64) * width + first_column
        for top in range(0, CONFIG.tokens, RANKS_TILE.block_rows):
            token = top + tl.arange(0, RANKS_TILE.block_rows)[:, None]
            _sum_ranks(
                channel,
                destinations + first * CONFIG.top_k,
                out_tile,
                token,
                tokens - first,
                rows,
                CONFIG,
                RANKS_TILE,
            )
        if DISCARDS:
            _discard_sums(channel, rows, CONFIG)
        first += stride
    rounds.close(channel, out, tl.cast(tokens, tl.int64) * width)
