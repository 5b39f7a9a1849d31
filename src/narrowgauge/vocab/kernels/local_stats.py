"""The kernels that reduce each row of one rank's logits to its local stats."""

import triton
import triton.language as tl

from narrowgauge.vocab.kernels.rows import COUNTS, HEADER, INF, TARGET, own_rows, read, row_start


@triton.jit
def _nan_as_inf(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, INF)


@triton.jit
def _write_header(
    row_stats: tl.tensor,
    start: tl.tensor,
    target_id: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
) -> None:
    column = target_id - first
    is_here = (column >= 0) & (column < width)
    tl.store(row_stats, tl.load(start + column * stride, is_here, 0.0).to(tl.float32))
    tl.store(row_stats + 1, tl.cast(width, tl.float32))
    tl.store(row_stats + 2, weight)
    clamped = tl.minimum(tl.maximum(target_id, -(2**31)), 2**31 - 1).to(tl.int32)
    tl.store(row_stats + TARGET, clamped.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_max_sum(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    thresholds: tl.tensor,
    stats: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    if thresholds is not None:
        threshold = tl.load(thresholds + row)
    row_max = tl.full((ROWS, 1), -INF, tl.float32)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for column in range(0, width, BLOCK):
        x = read(start, column + tl.arange(0, BLOCK)[None, :], width, stride)
        if thresholds is not None:
            x = tl.where(x < threshold, -INF, x)
        new_max = tl.maximum(row_max, tl.max(x, 1, keep_dims=True))
        shift = tl.where(new_max == -INF, 0.0, new_max)
        acc = acc * tl.exp(row_max - shift) + tl.exp(x - shift)
        row_max = new_max
    row_stats = stats + row * (HEADER + 1)
    target_id = tl.load(target + row).to(tl.int64)
    _write_header(row_stats, start, target_id, first, width, stride, tl.sum(acc, 1, keep_dims=True))
    tl.store(row_stats + HEADER, row_max)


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
def portable_vocab_top_k(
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
    stats: tl.tensor,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Takes logits from the largest down. Each step reads only the span that holds the best one left."""
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    row_stats = stats + row * (HEADER + k)
    spans, span, lane = tl.cdiv(width, SPAN), tl.arange(0, SPANS)[None, :], tl.arange(0, SPAN)[None, :]
    left = tl.load(maxima + row * spans + span, span < spans, -INF)
    best = tl.max(left, 1, keep_dims=True)
    taken = tl.zeros((ROWS, 1), tl.int32)
    is_open = best > -INF
    while tl.max(is_open.to(tl.int32)) > 0:
        chosen = tl.min(tl.where(left == best, span, SPANS), 1, keep_dims=True)
        x = _nan_as_inf(read(start, chosen * SPAN + lane, width, stride))
        ties = tl.sum(((x == best) & is_open).to(tl.int32), 1, keep_dims=True)
        tl.store(row_stats + HEADER + taken + lane, best, lane < tl.minimum(ties, k - taken))
        taken += ties
        left = tl.where(span == chosen, tl.max(tl.where(x < best, x, -INF), 1, keep_dims=True), left)
        following = tl.max(left, 1, keep_dims=True)
        is_open = is_open & (following > -INF) & ((taken < k) | (following == best))
        best = following
    entry = tl.arange(0, K)[None, :]
    tl.store(row_stats + HEADER + entry, -INF, (entry >= taken) & (entry < k))
    target_id = tl.load(target + row).to(tl.int64)
    _write_header(
        row_stats, start, target_id, first, width, stride, tl.maximum(taken - k + 1, 1).to(tl.float32)
    )
