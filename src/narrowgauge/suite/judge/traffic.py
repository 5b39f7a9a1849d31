"""Watching a call: its library collectives, our kernels, and the bytes that it sends to other ranks.

A collective counts as the least that it must send, whichever algorithm carries it.
"""

import contextlib
import functools
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, _symmetric_memory, distributed_c10d

from narrowgauge.comm import copy_engine
from narrowgauge.comm.calls import Call
from narrowgauge.comm.distributed import Distributed
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.backend import choose_backend, implementation
from narrowgauge.core.formats import ceil_div
from narrowgauge.fused import gather_matmul, norm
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
# Of the kernels that stage what they compute, those whose payload is the size of their slots' cells.
_FILL_THEIR_CELLS = ("portable_adam_gather", "portable_fp8_exchange")
_SYMMETRIC_COLLECTIVE = re.compile("reduce|all_gather|all_to_all|broadcast")
# Every call passes through it, in any mode and thread, and these operators have no kernel for it.
_KEY = torch._C.DispatchKey.BackendSelect


@dataclass
class Usage:
    collectives: set[str] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    # The library collectives in order, by their group's name and ranks.
    sequences: dict[tuple[str, tuple[int, ...]], list[str]] = field(default_factory=dict)
    sent: int | None = None
    # Whether more may have gone where it cannot be counted.
    is_partial: bool = False
    # Inside a collective whose bytes are counted already.
    is_inside: bool = False

    def add(self, size: int) -> None:
        if not self.is_inside:
            self.sent = (self.sent or 0) + size


_has_peer_memory = False


def has_peer_memory() -> bool:
    return _has_peer_memory


def notice_peer_memory() -> None:
    """Before a solution is imported. What it does with its peers' memory cannot be seen from here."""
    rendezvous = _symmetric_memory.rendezvous

    @functools.wraps(rendezvous)
    def noticing(*arguments: Any, **options: Any) -> Any:
        global _has_peer_memory
        _has_peer_memory = True
        return rendezvous(*arguments, **options)

    _symmetric_memory.rendezvous = noticing


@contextlib.contextmanager
def watching(device: torch.device) -> Iterator[Usage]:
    """It leaves no hook behind, so timed calls pay nothing."""
    usage = Usage()
    with contextlib.ExitStack() as stack:
        _watch_operators(usage, stack)
        _watch_transport(Distributed, usage, stack)
        if importlib.util.find_spec("triton") is not None:
            _watch_kernels(usage, stack)
            _watch_fused(choose_backend(device), usage, stack)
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


def _watch_operators(usage: Usage, stack: contextlib.ExitStack) -> None:
    def watch(operator: Any, name: str, position: int | None) -> Callable[..., Any]:
        def note(keys: Any, *arguments: Any, **options: Any) -> Any:
            usage.collectives.add(name)
            if position is None:
                usage.is_partial = True
            else:
                names = (each.name for each in operator._schema.arguments)
                _note_operator(usage, name, arguments[position], dict(zip(names, arguments, strict=False)))
            return operator.redispatch(keys.remove(_KEY), *arguments, **options)

        return note

    symmetric = {name: (f"symm_mem.{name}", None) for name in _symmetric_collectives()}
    for namespace, operators in (("c10d", _OPERATORS), ("symm_mem", symmetric)):
        library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for name, facts in operators.items():
            operator = getattr(getattr(torch.ops, namespace), name).default
            library.impl(name, watch(operator, *facts), _KEY.name, with_keyset=True)


def _note_operator(usage: Usage, name: str, inputs: Any, arguments: dict[str, Any]) -> None:
    group = ProcessGroup.unbox(arguments["process_group"])
    if name not in ("send", "recv") and (members := distributed_c10d._world.pg_group_ranks.get(group)):
        usage.sequences.setdefault((group.group_name, tuple(sorted(members))), []).append(name)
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
        usage.add(0 if name == "recv" else _leaving(name, size, ranks, is_root))


@functools.cache
def _symmetric_collectives() -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    ours = (name for space, _, name in names if space == "symm_mem" and "." not in name)
    return [name for name in ours if _SYMMETRIC_COLLECTIVE.search(name)]


def _watch_transport(transport: type, usage: Usage, stack: contextlib.ExitStack) -> None:
    def place(self: Any) -> tuple[int, int]:
        if transport is Distributed:
            return self._member.rank, self._member.size
        return self.workspace.rank, self.workspace.ranks

    def dense(self: Any, x: Tensor, call: Call) -> int:
        rank, ranks = place(self)
        name = call._replace(part_of=None).name
        return _leaving(name, _travelling(x, call.wire), ranks, rank == call.src)

    def ragged(self: Any, x: Tensor, splits: Tensor, capacity: int, wire: str | None) -> int:
        rank = place(self)[0]
        return sum(
            _travelling(x[: max(0, rows)], wire) for to, rows in enumerate(splits.tolist()) if to != rank
        )

    _count(transport, "dense", dense, usage, stack)
    _count(transport, "ragged", ragged, usage, stack)


def _watch_kernels(usage: Usage, stack: contextlib.ExitStack) -> None:
    from narrowgauge.comm.symmetric.transport import Symmetric
    from narrowgauge.core import launch

    run, enter = launch._run, Workspace.enter

    def name_kernel(call: launch.Launch, gpu: int | None) -> None:
        usage.kernels.add(call.kernel.fn.__name__)
        run(call, gpu)

    def notice_kernel(workspace: Workspace) -> None:
        """Every kernel that can reach a peer comes through here first."""
        usage.is_partial |= not usage.is_inside
        enter(workspace)

    stack.enter_context(mock.patch.object(launch, "_run", name_kernel))
    stack.enter_context(mock.patch.object(Workspace, "enter", notice_kernel))
    _watch_transport(Symmetric, usage, stack)


def _watch_fused(backend: str, usage: Usage, stack: contextlib.ExitStack) -> None:
    """Each counts as the plain collective inside it. Expert parallelism's kernels stay unobserved."""
    from narrowgauge.fused import staging

    def gathered(member: Any, a: Tensor, b: Tensor, is_fp8: bool, *others: Any) -> int:
        return _leaving("all_gather", _travelling(a, "fp8" if is_fp8 else None), member.size)

    def reduced(transport: Any, a: Tensor, b: Tensor, out: Tensor, tag: int) -> int:
        name = "all_reduce" if len(out) == len(a) else "reduce_scatter"
        return _leaving(name, len(a) * b.shape[1] * a.itemsize, transport.workspace.ranks)

    def normed(x: Tensor, *others: Any) -> int:
        call, where = others[4:]
        return _leaving(call._replace(part_of=None).name, x.nbytes, where.ranks)

    def copied(transport: Any, x: Tensor, *others: Any) -> int:
        return _leaving("all_gather", x.nbytes, transport.workspace.ranks)

    def staged(
        transport: Any, kernel: Any, arguments: Any, tag: int, lines: int, method: Any, *others: Any
    ) -> int | None:
        if kernel.fn.__name__ not in _FILL_THEIR_CELLS:
            return None
        # Each peer takes one piece.
        return lines * method.cell_bytes // method.height * (transport.workspace.ranks - 1)

    _count(gather_matmul, "multiply", gathered, usage, stack)
    if backend != "reference":
        _count(implementation("narrowgauge.fused.matmul_reduce", backend), "multiply", reduced, usage, stack)
    _count(norm, "_reduce_norm", normed, usage, stack)
    _count(copy_engine, "_copy", copied, usage, stack)
    _count(staging, "launch", staged, usage, stack)


def _count(
    owner: Any, name: str, measure: Callable[..., int | None], usage: Usage, stack: contextlib.ExitStack
) -> None:
    function = getattr(owner, name)

    def counting(*arguments: Any, **options: Any) -> Any:
        if usage.is_inside or (size := measure(*arguments, **options)) is None:
            return function(*arguments, **options)
        usage.add(size)
        usage.is_inside = True
        try:
            return function(*arguments, **options)
        finally:
            usage.is_inside = False

    stack.enter_context(mock.patch.object(owner, name, counting))


def _leaving(name: str, size: int, ranks: int, is_source: bool = False) -> int:
    """The bytes that reach other ranks, for an input of `size` bytes."""
    if name in ("all_gather", "broadcast"):
        return size * (ranks - 1) if is_source or name == "all_gather" else 0
    return (size - size // ranks) * (2 if name == "all_reduce" else 1)


def _travelling(x: Tensor, wire: str | None) -> int:
    return x.nbytes if wire is None else ceil_div(x.numel(), WIRES[wire].length) * WIRES[wire].block_bytes
