"""Watching a call: its library collectives, our kernels, and the bytes that it hands to the link.

Those are the bytes of each collective's input as it travels, and an all-reduce counts twice.
"""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import _symmetric_memory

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
# For each: its usual name, the position of its input, and how often that counts.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 2),
    "allreduce_coalesced_": ("all_reduce", 0, 2),
    "reduce_": ("reduce", 0, 1),
    "broadcast_": ("broadcast", 0, 1),
    "allgather_": ("all_gather", 1, 1),
    "_allgather_base_": ("all_gather", 1, 1),
    "allgather_coalesced_": ("all_gather", 1, 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 1),
    "reduce_scatter_": ("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 1),
    "alltoall_": ("all_to_all", 1, 1),
    "alltoall_base_": ("all_to_all", 1, 1),
    "gather_": ("gather", 1, 1),
    "scatter_": ("scatter", 1, 1),
    "send": ("send", 0, 1),
    "recv_": ("recv", 0, 0),
    "recv_any_source_": ("recv", 0, 0),
    "barrier": ("barrier", 0, 0),
    "monitored_barrier_": ("barrier", 0, 0),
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
    sent: int | None = None
    # Whether more may have gone where it cannot be counted.
    is_partial: bool = False
    # Inside a collective whose bytes are counted already.
    is_inside: bool = False

    def add(self, size: int) -> None:
        if not self.is_inside:
            self.sent = (self.sent or 0) + size


_has_peer_memory = False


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


def _watch_operators(usage: Usage, stack: contextlib.ExitStack) -> None:
    def watch(operator: Any, name: str, position: int | None, times: int) -> Callable[..., Any]:
        def note(keys: Any, *arguments: Any, **options: Any) -> Any:
            usage.collectives.add(name)
            if position is None:
                usage.is_partial = True
            elif times:
                usage.add(times * sum(x.nbytes for x in trees.tensors(arguments[position]).values()))
            return operator.redispatch(keys.remove(_KEY), *arguments, **options)

        return note

    symmetric = {name: (f"symm_mem.{name}", None, 0) for name in _symmetric_collectives()}
    for namespace, operators in (("c10d", _OPERATORS), ("symm_mem", symmetric)):
        library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for name, facts in operators.items():
            operator = getattr(getattr(torch.ops, namespace), name).default
            library.impl(name, watch(operator, *facts), _KEY.name, with_keyset=True)


@functools.cache
def _symmetric_collectives() -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    ours = (name for space, _, name in names if space == "symm_mem" and "." not in name)
    return [name for name in ours if _SYMMETRIC_COLLECTIVE.search(name)]


def _watch_transport(transport: type, usage: Usage, stack: contextlib.ExitStack) -> None:
    def dense(_: Any, x: Tensor, call: Call) -> int:
        return _travelling(x, call.wire) * _times(call)

    def ragged(_: Any, x: Tensor, splits: Tensor, capacity: int, wire: str | None) -> int:
        return _travelling(x[: max(0, int(splits.sum()))], wire)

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

    def gathered(_: Any, a: Tensor, b: Tensor, is_fp8: bool, *others: Any) -> int:
        return _travelling(a, "fp8" if is_fp8 else None)

    def reduced(_: Any, a: Tensor, b: Tensor, out: Tensor, tag: int) -> int:
        return len(a) * b.shape[1] * a.itemsize * (2 if len(out) == len(a) else 1)

    def staged(
        _: Any, kernel: Any, arguments: Any, tag: int, lines: int, method: Any, *others: Any
    ) -> int | None:
        if kernel.fn.__name__ not in _FILL_THEIR_CELLS:
            return None
        return lines * method.pieces * method.cell_bytes // method.height

    _count(gather_matmul, "multiply", gathered, usage, stack)
    if backend != "reference":
        _count(implementation("narrowgauge.fused.matmul_reduce", backend), "multiply", reduced, usage, stack)
    _count(norm, "_reduce_norm", lambda x, *others: x.nbytes * _times(others[4]), usage, stack)
    _count(copy_engine, "_copy", lambda _, x, *others: x.nbytes, usage, stack)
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


def _times(call: Call) -> int:
    return 2 if call.op is not None and call.scatter_dim is None else 1


def _travelling(x: Tensor, wire: str | None) -> int:
    return x.nbytes if wire is None else ceil_div(x.numel(), WIRES[wire].length) * WIRES[wire].block_bytes
