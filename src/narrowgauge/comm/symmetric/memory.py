"""Memory that every rank of a group maps."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.comm.faults import CommError
from narrowgauge.runtime.compat.distributed import empty_symmetric, rendezvous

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
    own = _together(meet, lambda: empty_symmetric(size, device))
    handle = _together(meet, lambda: rendezvous(own, MeetingStore(meet), rank, ranks))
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


class MeetingStore(dist.Store):
    """Turns each step of torch's rendezvous into a meeting. It is a barrier, or sets keys that end in a rank.

    The group's own store would not do. Its waits know nothing of our deadline, or of a peer that has failed.
    Older releases also number the steps with one counter for the whole process, so ranks that have been in
    different groups would wait for each other under different keys.
    """

    def __init__(self, meet: Meet) -> None:
        super().__init__()
        self._meet = meet

    def set(self, key: str, value: Any) -> None:
        self._values = _share(self._meet, bytes(value).hex())

    def wait(self, *keys_and_timeout: Any) -> None:
        """`set` and `add` have waited already."""

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[int(key.rpartition("/")[2])])

    def add(self, key: str, value: int) -> int:
        """torch's barrier counts arrivals with this, and is done once it returns them all."""
        return sum(_share(self._meet, value))


def _share_files(size: int, rank: int, meet: Meet) -> Mapping:
    """For kernels in Triton's interpreter. The files go once all ranks have mapped them."""
    with tempfile.NamedTemporaryFile(prefix="narrowgauge-") as file:
        file.truncate(size)
        mapped = functools.partial(torch.from_file, shared=True, size=size, dtype=torch.uint8)
        names = _share(meet, file.name)
        return _together(meet, lambda: Mapping(mapped(names[rank]), [*map(mapped, names)]))
