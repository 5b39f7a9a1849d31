"""Allocating symmetric memory, which every rank of a group maps."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.comm.faults import CommError
from narrowgauge.runtime.compat.distributed import empty_symmetric, rendezvous

Result = TypeVar("Result")
# A host all-gather: takes a purpose and this rank's JSON value, and returns every rank's.
GatherObjects = Callable[[str, Any], list[Any]]


class Mapping(NamedTuple):
    own: Tensor  # bytes; freeing it frees the memory
    views: list[Tensor]  # of every rank's bytes; they do not keep `own` alive
    handle: object = None


def allocate(size: int, device: torch.device, rank: int, ranks: int, gather: GatherObjects) -> Mapping:
    """Collective. If it fails on any rank, it raises on all."""
    if device.type != "cuda":
        return _share_files(size, rank, gather)
    own = _on_all_ranks(gather, lambda: empty_symmetric(size, device))
    handle = _on_all_ranks(gather, lambda: rendezvous(own, RendezvousStore(gather), rank, ranks))
    return Mapping(own, [handle.get_buffer(peer, (size,), torch.uint8) for peer in range(ranks)], handle)


def _on_all_ranks(gather: GatherObjects, action: Callable[[], Result]) -> Result:
    problem = None
    try:
        result = action()
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        problem = str(error).partition("\n")[0]
    _gather_or_raise(gather, None, problem)
    return result


def _gather_or_raise(gather: GatherObjects, value: Any, problem: str | None = None) -> list[Any]:
    """A rank that failed may be at an earlier all-gather than the others, so all have one purpose."""
    values, problems = zip(*gather("an allocation of symmetric memory", [value, problem]), strict=True)
    for rank, theirs in enumerate(problems):
        if theirs is not None:
            raise MemoryError(f"rank {rank} could not get symmetric memory: {theirs}")
    return list(values)


class RendezvousStore(dist.Store):
    """Turns each step of torch's rendezvous (a barrier, or keys that end in a rank) into a host all-gather.

    The group's own store would not do. Its waits know nothing of our deadline, or of a peer that has failed.
    Older releases also number the steps with one counter for the whole process, so ranks that have been in
    different groups would wait for each other under different keys.
    """

    def __init__(self, gather: GatherObjects) -> None:
        super().__init__()
        self._gather = gather

    def set(self, key: str, value: Any) -> None:
        self._values = _gather_or_raise(self._gather, bytes(value).hex())

    def wait(self, *keys_and_timeout: object) -> None:
        """`set` and `add` have waited already."""

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[int(key.rpartition("/")[2])])

    def add(self, key: str, value: int) -> int:
        """torch's barrier counts arrivals with this, and is done once it returns them all."""
        return sum(_gather_or_raise(self._gather, value))


def _share_files(size: int, rank: int, gather: GatherObjects) -> Mapping:
    """For kernels in Triton's interpreter. The files go once all ranks have mapped them."""
    with tempfile.NamedTemporaryFile(prefix="narrowgauge-") as file:
        file.truncate(size)
        mapped = functools.partial(torch.from_file, shared=True, size=size, dtype=torch.uint8)
        names = _gather_or_raise(gather, file.name)
        return _on_all_ranks(gather, lambda: Mapping(mapped(names[rank]), [*map(mapped, names)]))
