"""torch's symmetric memory on the CPU, over shared files, for kernels in Triton's interpreter."""

import math
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.control import member_of
from narrowgauge.core.formats import round_up
from narrowgauge.runtime.compat.distributed import group_named, symmetric_memory

_PAD_BYTES = 9216
# By the address of a buffer. Nothing is freed: peers may hold its address, and the ranks are short-lived.
_allocations: dict[int, tuple[str, Tensor]] = {}
_handles: dict[tuple[int, str], "Handle"] = {}


def install() -> None:
    symmetric_memory().empty = empty
    symmetric_memory().rendezvous = rendezvous


def empty(*size: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    like = torch.empty(*size, dtype=dtype, device="meta")
    if torch.device(device or "cpu").type != "cpu":
        raise ValueError(f"these ranks are on the CPU, so device must be their inputs' device; got {device}")
    descriptor, name = tempfile.mkstemp()
    os.close(descriptor)
    memory = _map(name, round_up(max(like.nbytes, 1), 16) + _PAD_BYTES)
    _allocations[memory.data_ptr()] = (name, memory)
    return memory.new_empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, like.stride())


def rendezvous(tensor: Tensor, group: ProcessGroup | str) -> "Handle":
    group = group_named(group) if isinstance(group, str) else group
    address = tensor.untyped_storage().data_ptr()
    if address not in _allocations:
        raise ValueError("tensor must come from symmetric memory's `empty`; got an ordinary tensor")
    if (key := (address, group.group_name)) not in _handles:
        name, own = _allocations[address]
        names = member_of(group).agree(f"a rendezvous of {len(own) - _PAD_BYTES} bytes", name)
        _handles[key] = Handle(
            group.rank(), [own if each == name else _map(each, len(own)) for each in names]
        )
    return _handles[key]


class Handle:
    """Signals work as torch's do: a word for each channel and sender, which the receiver clears."""

    multicast_ptr = offset = 0
    signal_pad_size = _PAD_BYTES
    device = torch.device("cpu")

    def __init__(self, rank: int, memories: list[Tensor]) -> None:
        self.rank, self.world_size = rank, len(memories)
        self.buffer_size = len(memories[0]) - _PAD_BYTES
        self._buffers = [memory[:-_PAD_BYTES] for memory in memories]
        self._pads = [memory[-_PAD_BYTES:] for memory in memories]
        self.buffer_ptrs = [buffer.data_ptr() for buffer in self._buffers]
        self.signal_pad_ptrs = [pad.data_ptr() for pad in self._pads]
        self._tables = torch.tensor([self.buffer_ptrs, self.signal_pad_ptrs])
        self.buffer_ptrs_dev, self.signal_pad_ptrs_dev = (table.data_ptr() for table in self._tables)

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> Tensor:
        return self._buffers[rank].view(dtype).narrow(0, storage_offset, math.prod(sizes)).view(tuple(sizes))

    def get_remote_tensor(self, peer: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> Tensor:
        words = self._pads[rank].view(dtype or torch.uint32)[storage_offset:]
        return words[: math.prod(sizes)].view(tuple(sizes)) if sizes else words

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        peers = [rank for rank in range(self.world_size) if rank != self.rank]
        for peer in peers:
            self.put_signal(peer, channel, timeout_ms)
        for peer in peers:
            self._flip(self.rank, channel * self.world_size + peer, 1, peer, timeout_ms)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self._flip(dst_rank, channel * self.world_size + self.rank, 0, dst_rank, timeout_ms)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self._flip(self.rank, channel * self.world_size + src_rank, 1, src_rank, timeout_ms)

    def _flip(self, owner: int, slot: int, old: int, peer: int, timeout_ms: int) -> None:
        """Without a timeout, the supervisor's deadline ends the wait."""
        words, started = self._pads[owner].view(torch.int32).numpy(), time.monotonic()
        while words[slot] != old:
            if timeout_ms and 1000 * (time.monotonic() - started) > timeout_ms:
                raise TimeoutError(f"rank {peer} did not answer a signal within {timeout_ms} ms")
            time.sleep(0.001)
        words[slot] = 1 - old


def _map(name: str, size: int) -> Tensor:
    return torch.from_file(name, shared=True, size=size, dtype=torch.uint8)
