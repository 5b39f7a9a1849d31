"""A rank's symmetric workspace and tensors: their lifetime, their faults, and the order of their kernels."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.comm import faults, layout, traffic
from narrowgauge.comm.symmetric.memory import Mapping
from narrowgauge.runtime import plans


class Allocation(NamedTuple):
    """One symmetric tensor's allocation."""

    number: int  # the same on all ranks
    offsets: Tensor  # from this rank's memory to each one's, in words
    views: list[Tensor]
    handle: object


class Workspace:
    """It never grows or moves, so CUDA graphs stay valid."""

    def __init__(self, rank: int, ranks: int, channels: int, allocate: Callable[[int], Mapping]) -> None:
        self.rank, self.ranks, self.channels = rank, ranks, channels
        self.blocks, self.timeout = channels, 0.0
        self._allocate, self._numbers = allocate, itertools.count()
        self._mapping = allocate(layout.workspace_bytes(channels))
        self.state = self._mapping.own.view(torch.int64)
        self.device = self.state.device
        # Kernels copy a fault to the host's memory, where a later call finds it without waiting.
        self._mirror = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self.state.is_cuda)
        self._mirrored = self._mirror.numpy()
        self._allocations: dict[int, Allocation] = {}
        self._stream: torch.cuda.Stream | None = None
        self._was_capturing = False

    def clear(self) -> None:
        """Needs a host barrier before and after, or a peer's first arrival flag could be wiped out."""
        header = [0] * layout.HEADER
        header[layout.RANK], header[layout.SIZE] = self.rank, self.ranks
        header[layout.TIMEOUT] = int(self.timeout * 1e9)
        header[layout.MIRROR] = (self._mirror.data_ptr() - self.state.data_ptr()) // 8
        header[layout.OFFSETS : layout.OFFSETS + self.ranks] = self._offsets(self._mapping)
        self.state[: layout.BUFFERS].zero_()[: layout.HEADER] = self.state.new_tensor(header)
        self.synchronize()
        self._mirrored[0] = 0

    def configure(self, timeout: float, max_sms: int | None) -> None:
        if (blocks := min(self.channels, max_sms or self.channels)) != self.blocks:
            self.blocks = blocks
            plans.forget()
        if timeout != self.timeout:
            self.timeout = timeout
            self.state[layout.TIMEOUT].fill_(int(timeout * 1e9))

    def enter(self) -> None:
        """Before each kernel: raise a known fault, and order it after the group's last on any stream."""
        plans.opaque(self._enter)

    def _enter(self) -> None:
        traffic.notice_kernel()
        if self._mirrored[0]:
            raise faults.from_word(int(self._mirrored[0]), self.timeout)
        if not self.state.is_cuda:
            return
        stream = torch.cuda.current_stream(self.device)
        is_capturing = torch.cuda.is_current_stream_capturing()
        if self._stream is not None and stream != self._stream:
            with torch.cuda.stream(self._stream):
                still_capturing = torch.cuda.is_current_stream_capturing()
            # No event can cross into or out of a capture.
            if is_capturing == self._was_capturing == still_capturing:
                stream.wait_stream(self._stream)
        self._stream, self._was_capturing = stream, is_capturing

    def synchronize(self) -> None:
        if self.state.is_cuda:
            torch.cuda.synchronize(self.device)

    def check(self) -> None:
        self.synchronize()
        if (word := int(self.state[layout.FAULT])) > 0:
            raise faults.from_word(word, self.timeout)

    def buffers(self) -> list[Tensor]:
        """Each rank's staging buffers as one tensor, for use between barriers of the whole group."""
        return [view[8 * layout.BUFFERS :] for view in self._mapping.views]

    def empty(self, size: int) -> Tensor:
        """Bytes that peers can read in place."""
        mapping = self._allocate(size)
        offsets = self.state.new_tensor(self._offsets(mapping))
        storage = mapping.own.untyped_storage()
        self._allocations[storage.data_ptr()] = Allocation(
            next(self._numbers), offsets, mapping.views, mapping.handle
        )
        weakref.finalize(storage, self._allocations.pop, storage.data_ptr()).atexit = False
        return mapping.own

    def find(self, x: Tensor) -> tuple[Allocation | None, tuple[int, int] | None]:
        """If x is symmetric: its allocation, and what must be equal on all ranks."""
        if plans.is_temporary(x):
            return None, None
        plans.refuse("it passes a collective a tensor that may be symmetric")
        if self._allocations and (allocation := self._allocations.get(x.untyped_storage().data_ptr())):
            return allocation, (allocation.number, int(x.storage_offset()) * x.itemsize)
        return None, None

    def _offsets(self, mapping: Mapping) -> list[int]:
        starts = [mapping.own if peer == self.rank else view for peer, view in enumerate(mapping.views)]
        return [(start.data_ptr() - mapping.own.data_ptr()) // 8 for start in starts]
