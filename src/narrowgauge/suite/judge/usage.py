"""What one rank's call uses: library collectives, our kernels, and bytes sent to other ranks."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import ProcessGroup, get_process_group_ranks

from narrowgauge.comm.traffic import Meter, bytes_leaving, metering
from narrowgauge.runtime.compat.dispatcher import intercepting, operator_names
from narrowgauge.runtime.compat.distributed import symmetric_memory
from narrowgauge.runtime.context import watching_launches
from narrowgauge.suite.judge import trees

# Every process group's collectives pass through these operators, the functional ones too.
# For each: its usual name, and the position of its input.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("barrier", 0),
}
_SYMMETRIC_COLLECTIVE = re.compile("reduce|all_gather|all_to_all|broadcast")

_has_peer_memory = False


@dataclass
class Usage(Meter):
    collectives: set[str] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    # The library collectives in order, by their group's name and ranks.
    sequences: dict[tuple[str, tuple[int, ...]], list[str]] = field(default_factory=dict)
    host_reads: list[str] = field(default_factory=list)


@contextlib.contextmanager
def watching_usage() -> Iterator[Usage]:
    """It leaves no hook behind, so timed calls pay nothing."""
    usage = Usage()
    known = {name: functools.partial(_note_operator, usage, *facts) for name, facts in _OPERATORS.items()}
    symmetric = {name: functools.partial(_note_symmetric, usage, name) for name in _symmetric_collectives()}
    with (
        intercepting("c10d", known),
        intercepting("symm_mem", symmetric),
        metering(usage),
        watching_launches(lambda launched: usage.kernels.add(launched.kernel)),
    ):
        yield usage
    usage.is_partial |= _has_peer_memory


def find_unmatched(by_rank: Sequence[Usage]) -> str | None:
    """In words, the first library collective that a rank began and another of its group did not."""
    for key in sorted({key for usage in by_rank for key in usage.sequences}):
        ranks = key[1]
        turns = itertools.zip_longest(*(by_rank[rank].sequences.get(key, []) for rank in ranks))
        for number, names in enumerate(turns, 1):
            if len(set(names)) > 1:
                each = (
                    f"{name or 'missing'} on rank {rank}" for rank, name in zip(ranks, names, strict=True)
                )
                return f"a group's collective number {number} is {', '.join(each)}"
    return None


def has_peer_memory() -> bool:
    return _has_peer_memory


def notice_peer_memory() -> None:
    """Before a solution is imported. What it does with its peers' memory cannot be seen from here."""
    rendezvous = symmetric_memory().rendezvous

    @functools.wraps(rendezvous)
    def noticing(*arguments: Any, **options: Any) -> Any:
        global _has_peer_memory
        _has_peer_memory = True
        return rendezvous(*arguments, **options)

    symmetric_memory().rendezvous = noticing


def _note_symmetric(usage: Usage, name: str, arguments: dict[str, Any]) -> None:
    usage.collectives.add(f"symm_mem.{name}")
    usage.is_partial = True


def _note_operator(usage: Usage, name: str, position: int, arguments: dict[str, Any]) -> None:
    usage.collectives.add(name)
    group, inputs = ProcessGroup.unbox(arguments["process_group"]), [*arguments.values()][position]
    if name not in ("send", "recv"):
        # A group that was not made by torch.distributed's functions has no list of ranks.
        with contextlib.suppress(KeyError):
            members = tuple(sorted(get_process_group_ranks(group)))
            usage.sequences.setdefault((group.group_name, members), []).append(name)
    if name == "barrier":
        return
    rank, ranks = group.rank(), group.size()
    sizes = [x.nbytes for x in trees.tensors(inputs).values()]
    size, is_root = sum(sizes), rank == arguments.get("root_rank", arguments.get("dst"))
    if splits := arguments.get("input_split_sizes"):
        # torch is the one to refuse splits that do not fit.
        usage.add(size - size * sum(splits[rank : rank + 1]) // max(sum(splits), 1))
    elif "input_tensors" in arguments and name in ("all_to_all", "reduce_scatter", "scatter"):
        # A tensor for each rank. Only a scatter's source has any.
        usage.add(size - sum(sizes[rank::ranks]))
    elif name in ("reduce", "gather", "send"):
        usage.add(0 if is_root else size)
    else:
        usage.add(0 if name == "recv" else bytes_leaving(name, size, ranks, is_root))


@functools.cache
def _symmetric_collectives() -> list[str]:
    return [name for name in operator_names("symm_mem") if _SYMMETRIC_COLLECTIVE.search(name)]
