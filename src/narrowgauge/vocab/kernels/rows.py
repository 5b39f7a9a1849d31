"""What the kernels share: finding a program's rows, and reading their logits.

The logits are `tokens` rows of `width`, in sequences of `length`. Where a program takes ROWS rows, whatever
belongs to a whole row has shape (ROWS, 1).
"""

import triton
import triton.language as tl

from narrowgauge.vocab import passes

INF = tl.constexpr(float("inf"))
HEADER, TARGET = tl.constexpr(passes.HEADER), tl.constexpr(passes.TARGET)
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
