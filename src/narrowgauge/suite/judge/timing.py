"""Timing a correct solution beside the reference, on one rank."""

import contextlib
import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from narrowgauge.suite.judge import trees
from narrowgauge.suite.judge.checking import Arguments, Invocation, Trial, undisturbed
from narrowgauge.suite.judge.messages import Status, Timing, Topology

Figures = dict[str, dict[str, Any]]

_MOST_SETS = 12
# Of a GPU's memory, for the sets of a batch. Their values take as much again.
_MEMORY_SHARE = 1 / 20
_PROFILED_CALLS = 3


class Contender(NamedTuple):
    name: str
    function: Callable[..., Any]
    blame: Status
    setting: Callable[[], contextlib.AbstractContextManager[None]]


class Batch(NamedTuple):
    """Milliseconds, on the slowest rank."""

    wall: float  # a call, with the device idle before and after the batch, so no stream escapes
    stream: float  # a call, between events on the calling stream
    spent: float  # in all


def measure(trial: Trial, timing: Timing) -> None:
    """The figures are kept only if the solution is still right during the timing, and after it."""
    if (method := _METHODS.get(trial.seat.placement)) is None:
        return
    contenders = [
        Contender("reference", trial.problem.reference, Status.BAD_PROBLEM, undisturbed),
        Contender("solution", trial.solution, Status.RAISED, contextlib.nullcontext),
    ]
    figures = method(trial, contenders, timing)
    if trial.findings.fault is None:
        trial.check(" after the timing")
    if trial.findings.fault is None:
        trial.findings.timing = figures


class _Track:
    """Sets of arguments. A batch uses each once, and before it each is refilled with other values."""

    def __init__(self, trial: Trial) -> None:
        self._seat, self._values = trial.seat, [trial.draw()]
        self._keep = trial.keep
        self._is_gpu, self._turn = self._seat.device.type == "cuda", 0
        card = torch.cuda.get_device_properties(self._seat.device) if self._is_gpu else None
        size = sum(x.numel() * x.itemsize for x in trees.tensors(self._values).values())
        fitting = min(self._seat.meet(int(card.total_memory * _MEMORY_SHARE / (size + 1)) if card else 0))
        self._values += [trial.draw() for _ in range(min(max(fitting, 2), _MOST_SETS))]
        self._sets: list[Arguments] = trees.clone(self._values)
        self._flush = torch.empty(
            2 * card.L2_cache_size if card else 0, dtype=torch.uint8, device=self._seat.device
        )
        self._choice = random.Random(trial.task.seed)
        self.longest = len(self._sets) - 1
        self.sample: Invocation | None = None

    def run(self, contender: Contender, calls: int, fresh: Arguments | None = None) -> Batch:
        """One call, chosen at random, gets the `fresh` values, and is kept as the sample."""
        seat, begun = self._seat, time.perf_counter()
        seat.begin(f"the timing of the {contender.name}", contender.blame)
        self._turn += 1
        values = [self._values[(self._turn + index) % len(self._sets)] for index in range(calls + 1)]
        chosen = None
        if fresh is not None:
            chosen = self._choice.randint(1, calls)
            values[chosen] = fresh
        for index, source in enumerate(values):
            self._sets[index] = trees.fit(self._sets[index], source)
            trees.refill(self._sets[index], source)
        self._flush.zero_()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if self._is_gpu else []
        with contender.setting():
            # Untimed. It brings the ranks into step more closely than a meeting could.
            contender.function(*self._sets[0])
            seat.synchronize()
            started = time.perf_counter()
            if events:
                events[0].record()
            for index in range(1, calls + 1):
                result = contender.function(*self._sets[index])
                if index == chosen:
                    self.sample = self._keep("a timed call", self._sets[index], values[index], result)
                del result
            if events:
                events[1].record()
            seat.synchronize()
        wall, spent = (1000 * (time.perf_counter() - since) for since in (started, begun))
        stream = events[0].elapsed_time(events[1]) if events else wall
        return Batch(*map(max, zip(*seat.meet((wall / calls, stream / calls, spent)), strict=True)))

    def peak(self, contender: Contender) -> int | None:
        """The most that a call takes from torch's allocator, its result included."""
        if not self._is_gpu:
            return None
        self._seat.begin(f"the timing of the {contender.name}", contender.blame)
        # Garbage that went during the call would hide as much of its peak.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        # What was asked for: the size of the blocks that it got depends on what ran before.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with contender.setting():
            contender.function(*self._sets[0])
        return max(self._seat.meet(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before))


def _race(trial: Trial, contenders: list[Contender], timing: Timing) -> Figures:
    track, budget = _Track(trial), 1000 * timing.seconds / timing.rounds
    calls, figures = {}, Figures()
    for contender in contenders:
        calls[contender] = int(min(max(budget / track.run(contender, 1).wall, 1), track.longest))
        figures[contender.name] = {"ms": [], "stream_ms": [], "peak_bytes": track.peak(contender)}
    for index in range(timing.rounds):
        # The order turns round, so that neither always meets a hot card.
        for contender in reversed(contenders) if index % 2 else contenders:
            batches = [track.run(contender, calls[contender])]
            while sum(batch.spent for batch in batches) < budget:
                batches.append(track.run(contender, calls[contender]))
            figures[contender.name]["ms"].append(statistics.median(batch.wall for batch in batches))
            figures[contender.name]["stream_ms"].append(statistics.median(batch.stream for batch in batches))
    # With values that came round before, an old result could happen to be the right one.
    track.run(contenders[-1], calls[contenders[-1]], fresh=trial.draw())
    trial.judge([track.sample] if track.sample else [])
    return figures


def _profile(trial: Trial, contenders: list[Contender], timing: Timing) -> Figures:
    """Ranks that share a GPU take turns on it, so the time of a call would tell nothing."""
    seat, figures = trial.seat, Figures()
    sets = [trial.draw() for _ in range(_PROFILED_CALLS)]
    for contender in contenders:
        seat.begin(f"the timing of the {contender.name}", contender.blame)
        seat.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seat.meet()
            with contender.setting():
                for arguments in sets:
                    contender.function(*arguments)
            seat.synchronize()
        events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        kernels = [each for each in events if not each.name.startswith(("Memcpy", "Memset", "gloo:"))]
        total = sum(each.time_range.elapsed_us() for each in kernels) / 1000
        # Where the profiler is not allowed, it sees nothing at all.
        figures[contender.name] = {
            "kernel_ms": total / len(sets) if events else None,
            "launches": len(kernels) / len(sets) if events else None,
        }
    return figures


_METHODS = {Topology.OWN_GPUS: _race, Topology.SHARED_GPU: _profile}
