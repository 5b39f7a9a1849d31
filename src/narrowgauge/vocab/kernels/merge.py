"""The kernels that merge and filter all ranks' stats of a token, and find its log-probability."""

import triton
import triton.language as tl

from narrowgauge.comm import faults
from narrowgauge.comm.kernels import channels
from narrowgauge.vocab.kernels.rows import COUNTS, HEADER, INF, TARGET, own_rows

_TARGETS, _KIND_SHIFT, _TOKEN_BITS = map(tl.constexpr, (faults.TARGETS, faults.KIND_SHIFT, faults.TOKEN_BITS))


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
