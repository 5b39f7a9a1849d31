"""Where the ranks are, and how a call on all of them is timed."""

import os
import statistics
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.bench.timing import turns
from narrowgauge.comm.streams import Streams
from narrowgauge.core.errors import UserError
from narrowgauge.runtime.compat import eager

Work = Callable[[Any], Tensor]  # takes a rank's group
# Long enough for the host to queue one call behind it, or a graph for every rank behind four.
_HEAD_START_CYCLES = 600_000


class World(Protocol):
    size: int
    device: torch.device
    groups: list[Any]  # of the ranks in this process
    description: str

    def run(self, work: Work) -> list[Tensor]: ...

    def prepare(self, work: Work, repeats: int) -> Callable[[], object]:
        """What queues `repeats` calls on each of this process's ranks."""

    def slowest(self, value: float) -> float: ...


class OneGpu:
    def __init__(self, size: int, device: torch.device) -> None:
        self._streams = Streams(size, device)
        self.size, self.device, self.groups = size, device, self._streams.groups
        self.description = (
            f"{size} ranks as streams of one GPU: this times the kernels against its memory, not a link"
        )

    def run(self, work: Work) -> list[Tensor]:
        self._streams.warm_up(work)
        results = self._streams.run(work)
        self._streams.check()
        return results

    def prepare(self, work: Work, repeats: int) -> Callable[[], object]:
        return self._streams.capture(lambda group: _repeat(work, group, repeats))[0]

    def slowest(self, value: float) -> float:
        self._streams.check()
        return value


class Torchrun:
    def __init__(self) -> None:
        index, needed = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if needed > torch.cuda.device_count():
            raise UserError(
                f"torchrun started {needed} ranks for {torch.cuda.device_count()} GPUs; "
                "without torchrun, ranks run as streams of one"
            )
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        dist.init_process_group("nccl", device_id=self.device)
        self.size, self.groups = dist.get_world_size(), [dist.group.WORLD]
        self.description = f"{self.size} ranks, each with a GPU"

    def run(self, work: Work) -> list[Tensor]:
        result = work(self.groups[0])
        comm.check()
        return [result]

    def prepare(self, work: Work, repeats: int) -> Callable[[], object]:
        return lambda: _repeat(work, self.groups[0], repeats)

    def slowest(self, value: float) -> float:
        comm.check()
        values = torch.tensor([value], device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.item()


def alternate(world: World, works: Mapping[str, Work], repeats: int, rounds: int) -> dict[str, float]:
    """Median microseconds of a call. Every rank must make as many calls, which rules out `do_bench`."""
    calls = {name: world.prepare(work, repeats) for name, work in works.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(times, rounds):
        times[name] += [_time(world, calls[name], repeats) for _ in range(4)][1:]
    return {name: statistics.median(samples) for name, samples in times.items()}


def _time(world: World, call: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    eager.sleep(_HEAD_START_CYCLES * repeats)
    start.record()
    call()
    end.record()
    end.synchronize()
    return world.slowest(1000 * start.elapsed_time(end) / repeats)


def _repeat(work: Work, group: Any, repeats: int) -> None:
    for _ in range(repeats):
        work(group)
