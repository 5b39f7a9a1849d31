"""Exchanges on a second stream, beside what the current one computes.

The two streams meet at each `start`, so they advance in phases:

    current   | compute 0  | compute 1  |
    side      | exchange 0 | exchange 1 |
            start        start        join

What one stream writes in a phase, the other may touch only in a later one.
"""

from collections.abc import Callable
from typing import Any

import torch


def new_stream(device: torch.device) -> Any:
    """A GEMM fills every SM that it finds free, so an exchange must have the first pick."""
    if device.type == "cuda":
        return torch.cuda.Stream(device, priority=-1)
    return torch.get_device_module(device).Stream()


class SideStream:
    """For one call. A CPU's streams do nothing, so there an exchange simply runs when it is started."""

    def __init__(self, stream: Any, device: torch.device) -> None:
        self._work: Callable[[], object] | None = None
        self._streams = torch.get_device_module(device)
        self._current, self._side = self._streams.current_stream(device), stream

    def start(self, work: Callable[[], object]) -> None:
        """End a phase, and begin the next with `work`, which holds its tensors and returns no new ones.

        It is kept until its phase ends. So the allocator reuses none of them early, without `record_stream`.
        """
        self._side.wait_stream(self._current)
        # In this order, the exchange is also ready to run before the GEMM that follows.
        self._current.wait_stream(self._side)
        self._work = work
        with self._streams.stream(self._side):
            work()

    def join(self) -> None:
        if self._work is not None:
            self._current.wait_stream(self._side)
            self._work = None

    # An error may end the call in the middle of a phase.
    __del__ = join
