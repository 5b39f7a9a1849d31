"""The kernels that boil each row of one rank's logits down to a record."""

import triton
import triton.language as tl

from narrowgauge.vocab.kernels.rows import COUNTS, HEADER, INF, TARGET, own_rows, read, row_start


@triton.jit
def _nan_as_inf(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, INF)


@triton.jit
def _write_header(
    record: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
) -> None:
    column = wanted - first
    is_here = (column >= 0) & (column < width)
    tl.store(record, tl.load(start + column * stride, is_here, 0.0).to(tl.float32))
    tl.store(record + 1, tl.cast(width, tl.float32))
    tl.store(record + 2, weight)
    clamped = tl.minimum(tl.maximum(wanted, -(2**31)), 2**31 - 1).to(tl.int32)
    tl.store(record + TARGET, clamped.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_summarize(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    floors: tl.tensor,
    records: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    if floors is not None:
        floor = tl.load(floors + row)
    peak = tl.full((ROWS, 1), -INF, tl.float32)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for column in range(0, width, BLOCK):
        x = read(start, column + tl.arange(0, BLOCK)[None, :], width, stride)
        if floors is not None:
            x = tl.where(x < floor, -INF, x)
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        shift = tl.where(higher == -INF, 0.0, higher)
        sums = sums * tl.exp(peak - shift) + tl.exp(x - shift)
        peak = higher
    record = records + row * (HEADER + 1)
    wanted = tl.load(target + row).to(tl.int64)
    _write_header(record, start, wanted, first, width, stride, tl.sum(sums, 1, keep_dims=True))
    tl.store(record + HEADER, peak)


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_span_maxima(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    maxima: tl.tensor,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The largest of every SPAN logits."""
    spans, blocks = tl.cdiv(width, SPAN), tl.cdiv(width, SPANS * SPAN)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    span = tl.program_id(0) % blocks * SPANS + tl.arange(0, SPANS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    x = read(start, span[:, None] * SPAN + tl.arange(0, SPAN)[None, :], width, stride)
    tl.store(maxima + row * spans + span, tl.max(_nan_as_inf(x), 1), span < spans)


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_shortlist(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    maxima: tl.tensor,
    k: tl.tensor,
    records: tl.tensor,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Takes logits from the largest down. Each step reads only the span that holds the best one left."""
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    record = records + row * (HEADER + k)
    spans, span, lane = tl.cdiv(width, SPAN), tl.arange(0, SPANS)[None, :], tl.arange(0, SPAN)[None, :]
    left = tl.load(maxima + row * spans + span, span < spans, -INF)
    best = tl.max(left, 1, keep_dims=True)
    taken = tl.zeros((ROWS, 1), tl.int32)
    is_open = best > -INF
    while tl.max(is_open.to(tl.int32)) > 0:
        chosen = tl.min(tl.where(left == best, span, SPANS), 1, keep_dims=True)
        x = _nan_as_inf(read(start, chosen * SPAN + lane, width, stride))
        copies = tl.sum(((x == best) & is_open).to(tl.int32), 1, keep_dims=True)
        tl.store(record + HEADER + taken + lane, best, lane < tl.minimum(copies, k - taken))
        taken += copies
        left = tl.where(span == chosen, tl.max(tl.where(x < best, x, -INF), 1, keep_dims=True), left)
        following = tl.max(left, 1, keep_dims=True)
        is_open = is_open & (following > -INF) & ((taken < k) | (following == best))
        best = following
    slot = tl.arange(0, K)[None, :]
    tl.store(record + HEADER + slot, -INF, (slot >= taken) & (slot < k))
    wanted = tl.load(target + row).to(tl.int64)
    _write_header(record, start, wanted, first, width, stride, tl.maximum(taken - k + 1, 1).to(tl.float32))
