"""Timing contenders fairly on a card whose clocks drift."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Reversible, Sequence
from typing import TypeVar

import torch

Call = Callable[[], object]
_T = TypeVar("_T")


def time_call(call: Call) -> float:
    """Median milliseconds between CUDA events, with L2 flushed before each call."""
    from triton.testing import do_bench

    return float(do_bench(call, return_mode="median"))


def turns(contenders: Reversible[_T], rounds: int) -> Iterator[_T]:
    """Each contender once a round. The order turns round, so none always meets a hot card."""
    for index in range(rounds):
        yield from reversed(contenders) if index % 2 else contenders


def alternate(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """Each contender's median over the rounds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(times, rounds):
        times[name].append(time_call(calls[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def time_kernels(calls: Sequence[Call]) -> float:
    """Mean milliseconds of a call's kernels, by torch's profiler: without the gaps that the host leaves."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for call in calls:
            call()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    return sum(event.device_time for event in kernels) / 1e3 / len(calls)
