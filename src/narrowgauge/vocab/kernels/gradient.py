"""The kernel of the backward pass."""

import triton
import triton.language as tl

from narrowgauge.vocab.kernels.rows import COUNTS, read, row_start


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
