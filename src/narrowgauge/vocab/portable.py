"""The passes as launches of Triton kernels, and their tiles. `passes.Passes` says what each does."""

import torch
from torch import Tensor

from narrowgauge.core.formats import ceil_div, next_power_of_two
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.vocab.kernels import (
    portable_vocab_backward,
    portable_vocab_compare_targets,
    portable_vocab_histogram,
    portable_vocab_max_sum,
    portable_vocab_merge,
    portable_vocab_span_maxima,
    portable_vocab_top_k,
)
from narrowgauge.vocab.passes import HEADER, Softmax

# Elements in a tile that only streams, and in one that has an accumulator for each pivot.
_STREAMED = 4096
_HISTOGRAM_TILE = 512
# Tokens whose targets one program compares.
_COMPARED = 256


def local_max_sum(logits: Tensor, target: Tensor, first: int, threshold: Tensor | None) -> Tensor:
    stats = logits.new_empty((len(target), HEADER + 1), dtype=torch.float32)
    rows, block = _tile(logits.shape[-1], _STREAMED)
    arguments = (*_describe(logits), target, first, threshold, stats)
    programs = ceil_div(len(target), rows)
    launch(logits.device, Launch(portable_vocab_max_sum, programs, arguments, (rows, block), warps=8))
    return stats


def local_top_k(logits: Tensor, target: Tensor, first: int, k: int) -> Tensor:
    tokens, width = len(target), logits.shape[-1]
    # A step goes over one span and over all the spans' maxima, so the square root is the best size.
    span = 1 << (width - 1).bit_length() // 2
    maxima = logits.new_empty((tokens, ceil_div(width, span)), dtype=torch.float32)
    spans = next_power_of_two(maxima.shape[1])
    together = min(spans, max(_STREAMED // span, 1))
    programs, arguments = tokens * ceil_div(width, together * span), (*_describe(logits), maxima)
    launch(logits.device, Launch(portable_vocab_span_maxima, programs, arguments, (together, span)))

    stats = logits.new_empty((tokens, HEADER + k), dtype=torch.float32)
    block_k = next_power_of_two(k)
    rows = max(256 // max(spans, block_k), 1)
    arguments = (*_describe(logits), target, first, maxima, k, stats)
    tile = rows, spans, span, block_k
    call = Launch(portable_vocab_top_k, ceil_div(tokens, rows), arguments, tile, _warps(spans))
    launch(logits.device, call)
    return stats


def compare_targets(stats: Tensor, state: Tensor | None) -> Tensor:
    ranks, tokens, k = *stats.shape[:2], stats.shape[2] - HEADER
    fault = stats.new_zeros(1, dtype=torch.int64)
    programs = ceil_div(tokens, _COMPARED)
    arguments = (stats.view(torch.int32), tokens, ranks, k, state, fault)
    launch(stats.device, Launch(portable_vocab_compare_targets, programs, arguments, (_COMPARED,)))
    return fault


def merge(
    stats: Tensor,
    fault: Tensor | None,
    target: Tensor,
    width: int,
    threshold: Tensor | None,
    top_k: int,
    top_p: float,
) -> tuple[Tensor, Tensor]:
    ranks, tokens, k = *stats.shape[:2], stats.shape[2] - HEADER
    log_probs, softmax = stats.new_empty(tokens), stats.new_empty((len(Softmax._fields), tokens))
    block = next_power_of_two(ranks * k)
    rows = min(max(512 // block, 1), 32)
    filters = threshold, top_k or None, top_p if top_p < 1 else None
    arguments = (stats, fault, tokens, ranks, k, target, width, *filters, log_probs, softmax)
    programs, warps = ceil_div(tokens, rows), max(_warps(4 * block), 4)
    launch(stats.device, Launch(portable_vocab_merge, programs, arguments, (rows, block), warps))
    return log_probs, softmax


def histogram(logits: Tensor, pivots: Tensor, row_max: Tensor | None) -> Tensor:
    histograms = torch.empty_like(pivots, dtype=torch.float64)
    rows, block = _tile(logits.shape[-1], _HISTOGRAM_TILE)
    programs, arguments = ceil_div(len(pivots), rows), (*_describe(logits), pivots, row_max, histograms)
    launch(logits.device, Launch(portable_vocab_histogram, programs, arguments, (rows, block)))
    return histograms


def backward(logits: Tensor, target: Tensor, first: int, softmax: Tensor, grad: Tensor, out: Tensor) -> None:
    _, block = _tile(logits.shape[-1], _STREAMED)
    programs = len(target) * ceil_div(logits.shape[-1], block)
    arguments = (*_describe(logits), target, first, softmax, grad, out)
    launch(logits.device, Launch(portable_vocab_backward, programs, arguments, (block,)))


def _describe(logits: Tensor) -> tuple[Tensor | int, ...]:
    sequences, length, width = logits.shape
    return logits, sequences * length, length, width, *logits.stride()


def _tile(width: int, elements: int) -> tuple[int, int]:
    """Rows and columns. Short rows share a program."""
    block = min(max(next_power_of_two(width), 32), elements)
    return elements // block, block


def _warps(elements: int) -> int:
    """As few as can hold them, since a reduction within a warp needs no barrier."""
    return min(max(elements // 1024, 1), 16)
