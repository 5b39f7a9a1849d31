"""The kernel of the radix select's histogram, for filters that a local top-k cannot serve."""

import triton
import triton.language as tl

from narrowgauge.vocab import passes
from narrowgauge.vocab.kernels.rows import COUNTS, own_rows, read, row_start

_PIVOTS = tl.constexpr(passes.PIVOTS)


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
