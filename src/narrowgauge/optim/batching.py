"""From stacks of any shapes to batches of one shape, through the iteration, and back."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import multiprocessors
from narrowgauge.optim import heuristics
from narrowgauge.optim.coefficients import Triple
from narrowgauge.optim.iteration import iterate, result_scale
from narrowgauge.optim.kernels import Descent, Kernels, Momentum, count_tiles, kernels


class Stack(NamedTuple):
    """Views of one shape, (matrices, rows, columns)."""

    source: Tensor
    buffer: Tensor | None  # of momentum
    target: Tensor
    scale: float = 1.0

    def wide(self) -> "Stack":
        if self.source.shape[1] <= self.source.shape[2]:
            return self
        return Stack(
            self.source.mT, None if self.buffer is None else self.buffer.mT, self.target.mT, self.scale
        )

    def part(self, start: int, end: int) -> "Stack":
        if end - start == len(self.source):
            return self
        buffer = None if self.buffer is None else self.buffer[start:end]
        return Stack(self.source[start:end], buffer, self.target[start:end], self.scale)


class Options(NamedTuple):
    steps: tuple[Triple, ...]
    backend: str
    use_syrk: bool | None
    momentum: Momentum | None = None
    descent: Descent | None = None  # without it, the target is overwritten


def orthogonalize(stacks: Iterable[Stack], options: Options) -> None:
    """The stacks are all on one device."""
    by_shape = collections.defaultdict(list)
    for stack in map(Stack.wide, stacks):
        if stack.source.numel():
            by_shape[stack.source.shape[1:]].append(stack)
    for (rows, columns), same_shape in by_shape.items():
        programs = multiprocessors(same_shape[0].source.device) if options.backend == "hopper" else 1
        size = heuristics.batch_size(sum(len(stack.source) for stack in same_shape), rows, columns, programs)
        for batch in _batches(same_shape, size):
            _run(batch, options)


def _batches(stacks: list[Stack], size: int) -> Iterator[list[Stack]]:
    batch, room = [], size
    for stack in stacks:
        start = 0
        while start < len(stack.source):
            end = min(start + room, len(stack.source))
            batch.append(stack.part(start, end))
            start, room = end, room - (end - start)
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch


def _run(batch: list[Stack], options: Options) -> None:
    like, bounds = batch[0].source, [0, *itertools.accumulate(stack.source.shape[0] for stack in batch)]
    ranges = list(zip(batch, map(slice, bounds, bounds[1:]), strict=True))
    shape = (bounds[-1], *heuristics.padded(*like.shape[1:]))
    config = heuristics.choose_config(*shape, options.steps, options.backend, options.use_syrk)
    is_ready = like.shape == shape and like.dtype == torch.bfloat16 and like.is_contiguous()
    copied = not is_ready or batch[0].buffer is not None
    staged = like.new_empty(shape, dtype=torch.bfloat16) if copied else like
    sum_squares = like.new_empty((shape[0], count_tiles(*shape[1:])), dtype=torch.float64)
    for stack, own in ranges:
        target = staged[own] if copied else None
        passes = passes_for(stack.target, options)
        passes.stage(stack.source, stack.buffer, options.momentum, target, sum_squares[own])
    # A tall matrix's target is transposed here, even where its source has become dense.
    out = (
        batch[0].target if is_ready and options.descent is None and batch[0].target.is_contiguous() else None
    )
    result = iterate(staged, sum_squares, config, in_place=copied, out=out)
    if result is out:
        return
    for stack, own in ranges:
        passes_for(stack.target, options).apply(
            result[own], stack.scale * result_scale(config), options.descent, stack.target
        )


def passes_for(target: Tensor, options: Options) -> Kernels:
    """The kernels compute in float32, so float64 takes the reference."""
    return kernels("reference" if target.dtype == torch.float64 else options.backend)
