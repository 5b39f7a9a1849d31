"""Sums that read their operands once, and write nothing as large."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.launch import Launch, launch

_COLUMN_TILE, _COLUMN_ROWS = (16, 256), 256
_VOCABULARY_BLOCK = 4096
_PAIR_TILE = (128, 128, 64)


@triton.jit
def sum_norm_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(width, BLOCK_N)
    strip = tl.program_id(0) // tiles
    column = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    gains, biases = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(strip * ROWS, tl.minimum(strip * ROWS + ROWS, rows), BLOCK_M):
        row = (first + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        offsets = row * width + column[None, :]
        inside = (row < rows) & (column[None, :] < width)
        gradient = tl.load(dy + offsets, inside, other=0.0).to(tl.float32)
        gains += gradient * tl.load(x + offsets, inside, other=0.0).to(tl.float32)
        biases += gradient
    out += strip.to(tl.int64) * 2 * width + column
    tl.store(out, tl.sum(gains, 0), column < width)
    tl.store(out + width, tl.sum(biases, 0), column < width)


@triton.jit
def pick_log_probs(
    logits: tl.tensor, labels: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, BLOCK_N)
    logits += row.to(tl.int64) * width
    largest, total = tl.cast(-3e38, tl.float32), tl.cast(0.0, tl.float32)
    for first in range(0, width, BLOCK_N):
        values = tl.load(logits + first + lane, first + lane < width, other=float("-inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(values, 0))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised), 0)
        largest = raised
    label = tl.load(labels + row)
    chosen = tl.load(logits + label, (label >= 0) & (label < width), other=float("nan")).to(tl.float32)
    tl.store(out + row, chosen - largest - tl.log(total))


@triton.jit(do_not_specialize=["own_first"])
def sum_pair_losses(
    images: tl.tensor,
    texts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    own_first: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, BLOCK_M)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = (tl.program_id(0) // row_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, width, BLOCK_K):
        across = first + tl.arange(0, BLOCK_K)[None, :]
        down = first + tl.arange(0, BLOCK_K)[:, None]
        a = tl.load(images + row * width + across, (row < rows) & (across < width), other=0.0)
        b = tl.load(texts + column * width + down, (column < columns) & (down < width), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    z = acc * scale + bias
    z = tl.where(column == own_first + row, -z, z)
    losses = tl.maximum(z, 0.0) + tl.log(1 + tl.exp(-tl.abs(z)))
    tl.store(out + tl.program_id(0), tl.sum(tl.where((row < rows) & (column < columns), losses, 0.0)))


def sum_columns(x: Tensor, dy: Tensor) -> Tensor:
    """Of `x * dy` and of `dy`: (2, H) in float32."""
    rows, width = x.shape
    partial = x.new_empty((ceil_div(rows, _COLUMN_ROWS), 2, width), dtype=torch.float32)
    programs = len(partial) * ceil_div(width, _COLUMN_TILE[1])
    arguments = (x.contiguous(), dy.contiguous(), partial, rows, width)
    launch(x.device, Launch(sum_norm_gradients, programs, arguments, (*_COLUMN_TILE, _COLUMN_ROWS)))
    return partial.sum(0)


def log_probs(logits: Tensor, labels: Tensor, out: Tensor) -> None:
    """All are dense. A label outside the vocabulary gets NaN."""
    arguments = (logits, labels, out, logits.shape[1])
    launch(out.device, Launch(pick_log_probs, len(logits), arguments, (_VOCABULARY_BLOCK,), warps=8))


def pair_losses(images: Tensor, texts: Tensor, own_first: int, scale: float, bias: float) -> Tensor:
    """The sum over all pairs, whose logits are never stored. Image i matches text `own_first + i`."""
    programs = ceil_div(len(images), _PAIR_TILE[0]) * ceil_div(len(texts), _PAIR_TILE[1])
    partial = images.new_empty(programs, dtype=torch.float32)
    sizes = (len(images), *texts.shape, own_first, float(scale), float(bias))
    arguments = (images.contiguous(), texts.contiguous(), partial, *sizes)
    launch(images.device, Launch(sum_pair_losses, programs, arguments, _PAIR_TILE, warps=8))
    return partial.sum()
