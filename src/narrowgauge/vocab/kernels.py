"""The Triton kernels of the passes, in the order of `passes.Passes`, which says what each computes.

The logits are `tokens` rows of `width`, in sequences of `length`. Where a program takes ROWS rows, whatever
belongs to a whole row has shape (ROWS, 1).
"""

import triton
import triton.language as tl

from narrowgauge.comm import faults
from narrowgauge.comm.kernels import channels
from narrowgauge.vocab import passes

INF = tl.constexpr(float("inf"))
HEADER, TARGET, _PIVOTS = map(tl.constexpr, (passes.HEADER, passes.TARGET, passes.PIVOTS))
_TARGETS, _KIND_SHIFT, _TOKEN_BITS = map(tl.constexpr, (faults.TARGETS, faults.KIND_SHIFT, faults.TOKEN_BITS))
# Arguments whose new values must compile nothing.
COUNTS = ("tokens", "length", "first", "k", "top_k")


@triton.jit
def own_rows(tokens: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one, and so store what it stores."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tokens - 1)


@triton.jit
def row_start(
    logits: tl.tensor, row: tl.tensor, length: tl.tensor, sequence_stride: tl.tensor, row_stride: tl.tensor
) -> tl.tensor:
    return logits + row // length * sequence_stride + row % length * row_stride


@triton.jit
def read(start: tl.tensor, columns: tl.tensor, width: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.load(start + columns.to(tl.int64) * stride, columns < width, -INF).to(tl.float32)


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


@triton.jit
def ordered_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as these float32 values do, with both zeros equal."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _radix_select(values: tl.tensor, weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The largest t with `sum(weights[values >= t]) >= goal`, found one bit at a time."""
    keys = ordered_bits(values)
    found = tl.where(tl.sum(tl.where(keys >= 0, weights, 0.0), 1, keep_dims=True) >= goal, 0, -(2**31))
    for step in range(31):
        trial = found + (2**30 >> step)
        weight = tl.sum(tl.where(keys >= trial, weights, 0.0), 1, keep_dims=True)
        found = tl.where(weight >= goal, trial, found)
    return tl.min(tl.where(keys >= found, values, INF), 1, keep_dims=True)


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_compare_targets(
    stats: tl.tensor,
    tokens: tl.tensor,
    ranks: tl.tensor,
    k: tl.tensor,
    state: tl.tensor,
    fault: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`stats` are seen as int32. `fault` starts as zero, and `state` may be None."""
    token = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tokens - 1)
    expected = tl.load(stats + token * (HEADER + k) + TARGET)
    details = tl.zeros((BLOCK,), tl.int64)
    for peer in range(1, ranks):
        rank = tl.cast(peer, tl.int64)
        theirs = tl.load(stats + (rank * tokens + token) * (HEADER + k) + TARGET)
        details = tl.where(theirs != expected, rank << _TOKEN_BITS | token, details)
    detail = tl.max(details, 0)
    if detail != 0:
        tl.atomic_max(fault, tl.cast(_TARGETS, tl.int64) << _KIND_SHIFT | detail, sem="relaxed")
        if state is not None:
            # After another fault the stats are garbage, and that fault is the one to name.
            channel = channels.observer(state, tl.arange(0, channels.LANES))
            channels.report(channel, channels.is_healthy(state), _TARGETS, 0, detail)


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_merge(
    stats: tl.tensor,
    fault: tl.tensor,
    tokens: tl.tensor,
    ranks: tl.tensor,
    k: tl.tensor,
    target: tl.tensor,
    width: tl.tensor,
    thresholds: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    log_probs: tl.tensor,
    softmax: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A rank's stats have k values. Each of `fault`, `thresholds`, `top_k` and `top_p` may be None."""
    row = own_rows(tokens, ROWS)
    index = tl.arange(0, BLOCK)[None, :]
    rank, entry = index // k, index % k
    row_stats = stats + (rank.to(tl.int64) * tokens + row) * (HEADER + k)
    is_last = (rank < ranks) & (entry == k - 1)
    values = tl.load(row_stats + HEADER + entry, rank < ranks, -INF)
    logit = tl.sum(tl.load(row_stats, is_last, 0.0), 1, keep_dims=True)
    is_uneven = is_last & (tl.load(row_stats + 1, is_last, 0.0) != tl.cast(width, tl.float32))
    row_max = tl.max(values, 1, keep_dims=True)
    mass = tl.load(row_stats + 2, is_last, 1.0) * tl.exp(values - row_max)

    threshold = tl.full((ROWS, 1), -INF, tl.float32)
    if thresholds is not None:
        threshold = tl.load(thresholds + row)
    if top_k is not None:
        threshold = _radix_select(values, 1.0, top_k)
    if top_p is not None:
        mass = tl.where(values < threshold, 0.0, mass)
        # The maximum weighs 1, so a goal of a half keeps it and nothing else.
        goal = tl.maximum(top_p * tl.sum(mass, 1, keep_dims=True), 0.5)
        threshold = tl.maximum(threshold, _radix_select(values, mass, goal))
    total = tl.sum(tl.where(values < threshold, 0.0, mass), 1, keep_dims=True)

    target_id = tl.load(target + row)
    is_agreed = tl.max(is_uneven.to(tl.int32), 1, keep_dims=True) == 0
    if fault is not None:
        is_agreed &= tl.load(fault) == 0
    is_valid = (target_id >= 0) & (target_id // width < ranks) & is_agreed
    log_sum = tl.where(is_valid & (tl.abs(row_max) < INF), tl.log(total), float("nan"))
    tl.store(log_probs + row, tl.where(logit < threshold, -INF, logit) - row_max - log_sum)
    tl.store(softmax + row, row_max)
    tl.store(softmax + tokens + row, log_sum)
    tl.store(softmax + tokens + tokens + row, tl.where(is_agreed, threshold, float("nan")))


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_histogram(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    all_pivots: tl.tensor,
    row_maxes: tl.tensor,
    histograms: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    if row_maxes is not None:
        row_max = tl.load(row_maxes + row)
    pivots = ()
    for i in tl.static_range(_PIVOTS):
        pivots += (tl.load(all_pivots + row * _PIVOTS + i),)  # type: ignore[assignment]
    acc = [tl.zeros((ROWS, BLOCK), tl.float32) for _ in pivots]
    lane = tl.arange(0, BLOCK)[None, :]
    x = read(start, lane, width, stride)
    for column in range(0, width, BLOCK):
        # The accumulators leave registers for few warps, so prefetch the next block while adding this one.
        following = read(start, column + BLOCK + lane, width, stride)
        mass = 1.0 if row_maxes is None else tl.exp(x - row_max)
        added = ()
        for i in tl.static_range(_PIVOTS):
            added += (tl.where(x >= pivots[i], acc[i] + mass, acc[i]),)  # type: ignore[assignment]
        x, acc = following, added  # type: ignore[assignment]
    for i in tl.static_range(_PIVOTS):
        tl.store(histograms + row * _PIVOTS + i, tl.sum(acc[i].to(tl.float64), 1, keep_dims=True))


@triton.jit(do_not_specialize=COUNTS)
def portable_vocab_backward(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    softmax: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x = read(row_start(logits, row, length, sequence_stride, row_stride), columns, width, stride)
    row_max, log_sum = tl.load(softmax + row), tl.load(softmax + tokens + row)
    threshold = tl.load(softmax + tokens + tokens + row)
    upstream = tl.load(grad + row).to(tl.float32)
    scale = tl.where(log_sum == log_sum, upstream, log_sum)
    # A target that wraps into range here is outside the vocabulary, so its scale is NaN.
    target_id = (tl.load(target + row) - first).to(columns.dtype)
    slope = (columns == target_id).to(tl.float32) - tl.exp(x - row_max - log_sum)
    dx = tl.where(upstream == 0, 0.0, tl.where(x < threshold, 0.0, slope) * scale)
    tl.store(out + row * width + columns, dx, columns < width)
