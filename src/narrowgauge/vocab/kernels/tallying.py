"""The kernel that tallies each row against its pivots, for filters that no shortlist can serve."""

import triton
import triton.language as tl

from narrowgauge.vocab import passes
from narrowgauge.vocab.kernels.rows import COUNTS, own_rows, read, row_start

_PIVOTS = tl.constexpr(passes.PIVOTS)


@triton.jit(do_not_specialize=COUNTS)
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
    row = own_rows(tokens, ROWS)
    start = row_start(logits, row, length, sequence_stride, row_stride)
    if peaks is not None:
        peak = tl.load(peaks + row)
    pivots = ()
    for i in tl.static_range(_PIVOTS):
        pivots += (tl.load(all_pivots + row * _PIVOTS + i),)  # type: ignore[assignment]
    sums = [tl.zeros((ROWS, BLOCK), tl.float32) for _ in pivots]
    lane = tl.arange(0, BLOCK)[None, :]
    x = read(start, lane, width, stride)
    for column in range(0, width, BLOCK):
        # The sums leave registers for few warps, so the next load travels while this block is added.
        following = read(start, column + BLOCK + lane, width, stride)
        mass = 1.0 if peaks is None else tl.exp(x - peak)
        added = ()
        for i in tl.static_range(_PIVOTS):
            added += (tl.where(x >= pivots[i], sums[i] + mass, sums[i]),)  # type: ignore[assignment]
        x, sums = following, added  # type: ignore[assignment]
    for i in tl.static_range(_PIVOTS):
        tl.store(tallies + row * _PIVOTS + i, tl.sum(sums[i].to(tl.float64), 1, keep_dims=True))
