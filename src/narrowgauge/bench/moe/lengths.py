"""What a token count that changes in every step costs the host, and the allocator."""

import os
import random
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from narrowgauge.bench.moe.cases import Shape
from narrowgauge.bench.moe.parallel import Inputs
from narrowgauge.runtime import plans

STEPS = 60


class Row(NamedTuple):
    changing: bool
    replayed: bool
    host_microseconds: float
    reserved_bytes: int


def measure(shape: Shape, device: torch.device, rounds: int) -> list[Row]:
    """Forward and backward in fp8. Changing counts lie between half the shape's and all, and never recur."""
    inputs, cases = Inputs.draw(shape, device), [(c, r) for r in (True, False) for c in (False, True)]
    runs: dict[tuple[bool, bool], list[tuple[float, int]]] = {case: [] for case in cases}
    counts = _counts(shape.T)
    for index in range(rounds):
        changing = [next(counts) for _ in range(STEPS)]
        for is_changing, is_replayed in reversed(cases) if index % 2 else cases:
            plans.forget()
            with mock.patch.dict(os.environ, NARROWGAUGE_REPLAY=str(int(is_replayed))):
                runs[is_changing, is_replayed].append(
                    _run(inputs, changing if is_changing else [shape.T] * STEPS)
                )
    return [
        Row(*case, statistics.median(us for us, _ in own), max(size for _, size in own))
        for case, own in runs.items()
    ]


def _counts(most: int) -> Iterator[int]:
    """Only a shape with fewer tokens than there are steps repeats any."""
    counts, generator = list(range(-(-most // 2), most + 1)), random.Random(0)
    while True:
        yield from generator.sample(counts, len(counts))


def _run(inputs: Inputs, counts: list[int]) -> tuple[float, int]:
    """The median time to queue a step on an idle device, and the most memory that torch held."""
    is_gpu, times = inputs.x.is_cuda, []
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for count in counts:
        batch = inputs._replace(
            **{name: getattr(inputs, name)[:count] for name in ("x", "ids", "weights", "grad")}
        )
        if is_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        batch.step()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times), torch.cuda.max_memory_reserved() if is_gpu else 0
