"""The Triton kernels of the passes.

The logits are `tokens` rows of `width`, in sequences of `length`. Where a program takes ROWS rows, whatever
belongs to a whole row has shape (ROWS, 1).
"""

import triton
import triton.language as tl

from narrowgauge.vocab import passes

_INF = tl.constexpr(float("inf"))
_HEADER = tl.constexpr(passes.HEADER)
_PIVOTS = tl.constexpr(passes.PIVOTS)
_COUNTS = ("tokens", "length", "first", "k", "top_k")


@triton.jit
def _own_rows(tokens: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one, and so store what it stores."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tokens - 1)


@triton.jit
def _row_start(
    logits: tl.tensor, row: tl.tensor, length: tl.tensor, sequence_stride: tl.tensor, row_stride: tl.tensor
) -> tl.tensor:
    return logits + row // length * sequence_stride + row % length * row_stride


@triton.jit
def _read(start: tl.tensor, columns: tl.tensor, width: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.load(start + columns.to(tl.int64) * stride, columns < width, -_INF).to(tl.float32)


@triton.jit
def _nan_as_inf(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, _INF)


@triton.jit
def _write_header(
    record: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
) -> None:
    is_here = (column >= 0) & (column < width)
    tl.store(record, tl.load(start + column * stride, is_here, 0.0).to(tl.float32))
    tl.store(record + 1, tl.cast(width, tl.float32))
    tl.store(record + 2, weight)


@triton.jit(do_not_specialize=_COUNTS)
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
    row = _own_rows(tokens, ROWS)
    start = _row_start(logits, row, length, sequence_stride, row_stride)
    if floors is not None:
        floor = tl.load(floors + row)
    peak = tl.full((ROWS, 1), -_INF, tl.float32)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for column in range(0, width, BLOCK):
        x = _read(start, column + tl.arange(0, BLOCK)[None, :], width, stride)
        if floors is not None:
            x = tl.where(x < floor, -_INF, x)
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        shift = tl.where(higher == -_INF, 0.0, higher)
        sums = sums * tl.exp(peak - shift) + tl.exp(x - shift)
        peak = higher
    record = records + row * (_HEADER + 1)
    wanted = tl.load(target + row).to(tl.int64) - first
    _write_header(record, start, wanted, width, stride, tl.sum(sums, 1, keep_dims=True))
    tl.store(record + _HEADER, peak)


@triton.jit(do_not_specialize=_COUNTS)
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
    start = _row_start(logits, row, length, sequence_stride, row_stride)
    x = _read(start, span[:, None] * SPAN + tl.arange(0, SPAN)[None, :], width, stride)
    tl.store(maxima + row * spans + span, tl.max(_nan_as_inf(x), 1), span < spans)


@triton.jit(do_not_specialize=_COUNTS)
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
    row = _own_rows(tokens, ROWS)
    start = _row_start(logits, row, length, sequence_stride, row_stride)
    record = records + row * (_HEADER + k)
    spans, span, lane = tl.cdiv(width, SPAN), tl.arange(0, SPANS)[None, :], tl.arange(0, SPAN)[None, :]
    left = tl.load(maxima + row * spans + span, span < spans, -_INF)
    best = tl.max(left, 1, keep_dims=True)
    taken = tl.zeros((ROWS, 1), tl.int32)
    is_open = best > -_INF
    while tl.max(is_open.to(tl.int32)) > 0:
        chosen = tl.min(tl.where(left == best, span, SPANS), 1, keep_dims=True)
        x = _nan_as_inf(_read(start, chosen * SPAN + lane, width, stride))
        copies = tl.sum(((x == best) & is_open).to(tl.int32), 1, keep_dims=True)
        tl.store(record + _HEADER + taken + lane, best, lane < tl.minimum(copies, k - taken))
        taken += copies
        left = tl.where(span == chosen, tl.max(tl.where(x < best, x, -_INF), 1, keep_dims=True), left)
        following = tl.max(left, 1, keep_dims=True)
        is_open = is_open & (following > -_INF) & ((taken < k) | (following == best))
        best = following
    slot = tl.arange(0, K)[None, :]
    tl.store(record + _HEADER + slot, -_INF, (slot >= taken) & (slot < k))
    wanted = tl.load(target + row).to(tl.int64) - first
    _write_header(record, start, wanted, width, stride, tl.maximum(taken - k + 1, 1).to(tl.float32))


@triton.jit
def _cut_off(values: tl.tensor, weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The largest value such that it and its betters weigh at least `goal`, found one bit at a time."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    found = tl.where(tl.sum(tl.where(keys >= 0, weights, 0.0), 1, keep_dims=True) >= goal, 0, -(2**31))
    for step in range(31):
        trial = found + (2**30 >> step)
        weight = tl.sum(tl.where(keys >= trial, weights, 0.0), 1, keep_dims=True)
        found = tl.where(weight >= goal, trial, found)
    return tl.min(tl.where(keys >= found, values, _INF), 1, keep_dims=True)


@triton.jit(do_not_specialize=_COUNTS)
def portable_vocab_settle(
    records: tl.tensor,
    tokens: tl.tensor,
    ranks: tl.tensor,
    k: tl.tensor,
    target: tl.tensor,
    width: tl.tensor,
    floors: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    log_probs: tl.tensor,
    softmax: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A record has k values. Each of `floors`, `top_k` and `top_p` may be None."""
    row = _own_rows(tokens, ROWS)
    index = tl.arange(0, BLOCK)[None, :]
    rank, slot = index // k, index % k
    record = records + (rank.to(tl.int64) * tokens + row) * (_HEADER + k)
    is_last = (rank < ranks) & (slot == k - 1)
    values = tl.load(record + _HEADER + slot, rank < ranks, -_INF)
    logit = tl.sum(tl.load(record, is_last, 0.0), 1, keep_dims=True)
    is_uneven = is_last & (tl.load(record + 1, is_last, 0.0) != tl.cast(width, tl.float32))
    peak = tl.max(values, 1, keep_dims=True)
    mass = tl.load(record + 2, is_last, 1.0) * tl.exp(values - peak)

    floor = tl.full((ROWS, 1), -_INF, tl.float32)
    if floors is not None:
        floor = tl.load(floors + row)
    if top_k is not None:
        floor = _cut_off(values, 1.0, top_k)
    if top_p is not None:
        mass = tl.where(values < floor, 0.0, mass)
        # The peak weighs 1, so a goal of a half keeps it and nothing else.
        goal = tl.maximum(top_p * tl.sum(mass, 1, keep_dims=True), 0.5)
        floor = tl.maximum(floor, _cut_off(values, mass, goal))
    total = tl.sum(tl.where(values < floor, 0.0, mass), 1, keep_dims=True)

    wanted = tl.load(target + row)
    is_valid = (wanted >= 0) & (wanted // width < ranks)
    is_valid &= tl.max(is_uneven.to(tl.int32), 1, keep_dims=True) == 0
    log_total = tl.where(is_valid & (tl.abs(peak) < _INF), tl.log(total), float("nan"))
    tl.store(log_probs + row, tl.where(logit < floor, -_INF, logit) - peak - log_total)
    tl.store(softmax + row, peak)
    tl.store(softmax + tokens + row, log_total)
    tl.store(softmax + tokens + tokens + row, floor)


@triton.jit(do_not_specialize=_COUNTS)
def portable_vocab_tally(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    sequence_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    all_pivots: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = _own_rows(tokens, ROWS)
    start = _row_start(logits, row, length, sequence_stride, row_stride)
    if peaks is not None:
        peak = tl.load(peaks + row)
    pivots = ()
    for i in tl.static_range(_PIVOTS):
        pivots += (tl.load(all_pivots + row * _PIVOTS + i),)  # type: ignore[assignment]
    sums = [tl.zeros((ROWS, BLOCK), tl.float32) for _ in pivots]
    lane = tl.arange(0, BLOCK)[None, :]
    x = _read(start, lane, width, stride)
    for column in range(0, width, BLOCK):
        # The sums leave registers for few warps, so the next load travels while this block is added.
        following = _read(start, column + BLOCK + lane, width, stride)
        mass = 1.0 if peaks is None else tl.exp(x - peak)
        added = ()
        for i in tl.static_range(_PIVOTS):
            added += (tl.where(x >= pivots[i], sums[i] + mass, sums[i]),)  # type: ignore[assignment]
        x, sums = following, added  # type: ignore[assignment]
    for i in tl.static_range(_PIVOTS):
        tl.store(tallies + row * _PIVOTS + i, tl.sum(sums[i].to(tl.float64), 1, keep_dims=True))


@triton.jit(do_not_specialize=_COUNTS)
def portable_vocab_differentiate(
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
    x = _read(_row_start(logits, row, length, sequence_stride, row_stride), columns, width, stride)
    peak, log_total = tl.load(softmax + row), tl.load(softmax + tokens + row)
    floor = tl.load(softmax + tokens + tokens + row)
    scale = tl.where(log_total == log_total, tl.load(grad + row).to(tl.float32), log_total)
    # A target that wraps into range here is outside the vocabulary, so its scale is NaN.
    wanted = (tl.load(target + row) - first).to(columns.dtype)
    slope = (columns == wanted).to(tl.float32) - tl.exp(x - peak - log_total)
    tl.store(out + row * width + columns, tl.where(x < floor, 0.0, slope) * scale, columns < width)
