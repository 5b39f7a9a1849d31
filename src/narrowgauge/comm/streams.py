"""Ranks as streams of one GPU. Unlike processes that share it, they really run at once.

That finds races, and times the kernels against the GPU's own memory. The process must start with
CUDA_DEVICE_MAX_CONNECTIONS=32, or two streams may share a queue and block each other.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from narrowgauge.comm import layout, members
from narrowgauge.comm.symmetric.memory import Mapping
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.core.backend import multiprocessors
from narrowgauge.runtime.compat.distributed import unowned_bytes

Result = TypeVar("Result")
_names = itertools.count()


class StreamGroup(NamedTuple):
    """One rank's `group` argument."""

    group_name: str
    position: int
    ranks: int
    is_virtual: bool = True

    def rank(self) -> int:
        return self.position

    def size(self) -> int:
        return self.ranks


class _Stream(members.Member):
    def kernels(self, device: torch.device, backend: str) -> Symmetric:
        if backend == "reference" or (transport := self.symmetric.get(device)) is None:
            raise RuntimeError(f"ranks as streams need kernels on their own GPU; got {backend} on {device}")
        return transport


class Streams:
    def __init__(self, size: int, device: torch.device, timeout: float = 10.0) -> None:
        self.device = device
        self.groups = [StreamGroup(f"stream-{next(_names)}", rank, size) for rank in range(size)]
        self.streams = _streams(device)[:size]
        self._members = [_Stream(rank, size) for rank in range(size)]
        waiting: list[collections.deque[Mapping]] = [collections.deque() for _ in range(size)]
        for group, member in zip(self.groups, self._members, strict=True):
            allocate = functools.partial(_allocate, waiting, member.rank, device)
            workspace = Workspace(member.rank, size, multiprocessors(device) // size, allocate)
            member.symmetric[device] = Symmetric(workspace)
            member.configure(timeout, None)
            members.virtual_members[group.group_name] = member
        self.reset()

    def run(self, work: Callable[[StreamGroup], Result]) -> list[Result]:
        """Queue `work` on every rank's stream, between what the current stream does before and after."""
        current, results = torch.cuda.current_stream(self.device), []
        for stream in self.streams:
            stream.wait_stream(current)
        for group, stream in zip(self.groups, self.streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(work(group))
        for stream in self.streams:
            current.wait_stream(stream)
        return results

    def warm_up(self, work: Callable[[StreamGroup], object]) -> None:
        """Run `work` with every wait disabled, to load its kernels, and discard the results.

        Loading a kernel may wait for those that are running, while they wait for a rank yet to be queued.
        """
        torch.cuda.synchronize(self.device)
        for member in self._members:
            member.workspaces()[0].state[layout.FAULT].fill_(-1)
        self.run(work)
        self.reset()

    def capture(self, work: Callable[[StreamGroup], Result]) -> tuple[Callable[[], object], list[Result]]:
        """A CUDA graph for each rank. Returns what replays them all, and the results that it overwrites."""
        self.warm_up(work)
        graphs, results = [torch.cuda.CUDAGraph() for _ in self.groups], []
        for group, stream, graph in zip(self.groups, self.streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.capture_begin()
                try:
                    results.append(work(group))
                finally:
                    graph.capture_end()
        # A graph's first replay loads it.
        self.warm_up(lambda group: graphs[group.position].replay())
        return functools.partial(self.run, lambda group: graphs[group.position].replay()), results

    def check(self) -> None:
        for member in self._members:
            member.check()

    def reset(self) -> None:
        torch.cuda.synchronize(self.device)
        for member in self._members:
            member.workspaces()[0].clear()


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(layout.MAX_RANKS)]


def _allocate(
    waiting: list[collections.deque[Mapping]], rank: int, device: torch.device, size: int
) -> Mapping:
    """The first rank to ask allocates for all."""
    if not waiting[rank]:
        buffers = []
        for stream in _streams(device)[: len(waiting)]:
            with torch.cuda.stream(stream):
                buffers.append(torch.empty(size, dtype=torch.uint8, device=device))
        views = [*map(unowned_bytes, buffers)]
        for queue, own in zip(waiting, buffers, strict=True):
            queue.append(Mapping(own, views))
    return waiting[rank].popleft()
