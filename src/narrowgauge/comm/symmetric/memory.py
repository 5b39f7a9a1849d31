"""Memory that every rank of a group maps."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from narrowgauge.comm.faults import CommError

# Takes a purpose and this rank's JSON value, and returns every rank's.
Meet = Callable[[str, Any], list[Any]]


class Mapping(NamedTuple):
    own: Tensor  # bytes; freeing it frees the memory
    views: list[Tensor]  # of every rank's bytes; they do not keep `own` alive
    handle: object = None


def allocate(size: int, device: torch.device, rank: int, ranks: int, meet: Meet) -> Mapping:
    """Collective. If it fails on any rank, it raises on all."""
    if device.type != "cuda":
        return _share_files(size, rank, meet)
    own = _together(meet, lambda: c10d._SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device))
    handle = _together(meet, lambda: _rendezvous(own, rank, ranks, meet))
    return Mapping(own, [handle.get_buffer(peer, (size,), torch.uint8) for peer in range(ranks)], handle)


def _together(meet: Meet, action: Callable[[], Any]) -> Any:
    result, problem = None, None
    try:
        result = action()
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        problem = str(error).partition("\n")[0]
    _share(meet, None, problem)
    return result


def _share(meet: Meet, value: Any, problem: str | None = None) -> list[Any]:
    """A rank with a problem may be at an earlier meeting than the others think, so all look alike."""
    values, problems = zip(*meet("an allocation of symmetric memory", [value, problem]), strict=True)
    for rank, theirs in enumerate(problems):
        if theirs is not None:
            raise MemoryError(f"rank {rank} could not get symmetric memory: {theirs}")
    return list(values)


class _MeetingStore(dist.Store):
    """Turns each exchange of torch's rendezvous, with keys that end in a rank, into a meeting.

    torch numbers them with one counter for the whole process, so ranks that have been in different groups
    would wait for each other under different keys. Its waits also know nothing of our deadline.
    """

    def __init__(self, meet: Meet) -> None:
        super().__init__()
        self._meet = meet

    def set(self, key: str, value: Any) -> None:
        self._values = _share(self._meet, bytes(value).hex())

    def wait(self, *keys_and_timeout: Any) -> None:
        """`set` has waited already."""

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[int(key.rpartition("/")[2])])


def _rendezvous(own: Tensor, rank: int, ranks: int, meet: Meet) -> Any:
    name: Any = f"narrowgauge-{own.data_ptr()}"
    store = _MeetingStore(meet)
    group = dist.ProcessGroup(store, rank, ranks)
    c10d._register_process_group(name, group)
    try:
        with torch.cuda.device(own.device):
            return c10d._SymmetricMemory.rendezvous(own, name)
    finally:
        c10d._unregister_process_group(name)


def _share_files(size: int, rank: int, meet: Meet) -> Mapping:
    """For kernels in Triton's interpreter. The files go once all ranks have mapped them."""
    with tempfile.NamedTemporaryFile(prefix="narrowgauge-") as file:
        file.truncate(size)
        mapped = functools.partial(torch.from_file, shared=True, size=size, dtype=torch.uint8)
        names = _share(meet, file.name)
        return _together(meet, lambda: Mapping(mapped(names[rank]), [*map(mapped, names)]))
