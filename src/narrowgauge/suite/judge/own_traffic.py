"""Noting narrowgauge's own kernels and the bytes that they send, by wrapping what launches them."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from narrowgauge.comm import copy_engine
from narrowgauge.comm.calls import Call
from narrowgauge.comm.distributed import Distributed
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.backend import choose_backend, implementation
from narrowgauge.core.formats import ceil_div
from narrowgauge.fused import gather_matmul, norm
from narrowgauge.runtime import plans
from narrowgauge.runtime.context import watching_launches
from narrowgauge.suite.judge.usage import Usage, bytes_leaving

# Of the kernels that stage what they compute, those whose payload is the size of their staged tiles.
_FILL_THEIR_TILES = ("portable_adam_gather", "portable_fp8_exchange")


def watch(device: torch.device, usage: Usage, stack: contextlib.ExitStack) -> None:
    # A launch plan would go past the wrappers, and those that they refuse must not be timed later.
    plans.forget()
    stack.callback(plans.forget)
    _watch_transport(Distributed, usage, stack)
    if importlib.util.find_spec("triton") is not None:
        _watch_kernels(usage, stack)
        _watch_fused(choose_backend(device), usage, stack)


def _watch_transport(transport: type, usage: Usage, stack: contextlib.ExitStack) -> None:
    def place(self: Any) -> tuple[int, int]:
        if transport is Distributed:
            return self._member.rank, self._member.size
        return self.workspace.rank, self.workspace.ranks

    def dense(self: Any, x: Tensor, call: Call) -> int:
        rank, ranks = place(self)
        name = call._replace(part_of=None).name
        return bytes_leaving(name, _bytes_on_wire(x, call.wire), ranks, rank == call.src)

    def ragged(self: Any, x: Tensor, splits: Tensor, capacity: int, wire: str | None) -> int:
        rank = place(self)[0]
        return sum(
            _bytes_on_wire(x[: max(0, rows)], wire) for to, rows in enumerate(splits.tolist()) if to != rank
        )

    _count(transport, "dense", dense, usage, stack)
    _count(transport, "ragged", ragged, usage, stack)


def _watch_kernels(usage: Usage, stack: contextlib.ExitStack) -> None:
    from narrowgauge.comm.symmetric.transport import Symmetric

    enter = Workspace.enter

    def notice_kernel(workspace: Workspace) -> None:
        """Every kernel that can reach a peer comes through here first."""
        usage.is_partial |= not usage.is_inside
        enter(workspace)

    stack.enter_context(watching_launches(lambda launched: usage.kernels.add(launched.kernel)))
    stack.enter_context(mock.patch.object(Workspace, "enter", notice_kernel))
    _watch_transport(Symmetric, usage, stack)


def _watch_fused(backend: str, usage: Usage, stack: contextlib.ExitStack) -> None:
    """Each counts as the plain collective inside it. Expert parallelism's kernels stay unobserved."""
    from narrowgauge.fused import staging

    def gathered(member: Any, a: Tensor, b: Tensor, is_fp8: bool, *others: Any) -> int:
        return bytes_leaving("all_gather", _bytes_on_wire(a, "fp8" if is_fp8 else None), member.size)

    def reduced(transport: Any, a: Tensor, b: Tensor, out: Tensor, tag: int) -> int:
        name = "all_reduce" if len(out) == len(a) else "reduce_scatter"
        return bytes_leaving(name, len(a) * b.shape[1] * a.itemsize, transport.workspace.ranks)

    def normed(x: Tensor, *others: Any) -> int:
        call, where = others[4:]
        return bytes_leaving(call._replace(part_of=None).name, x.nbytes, where.ranks)

    def copied(transport: Any, x: Tensor, *others: Any) -> int:
        return bytes_leaving("all_gather", x.nbytes, transport.workspace.ranks)

    def staged(
        transport: Any, kernel: Any, arguments: Any, tag: int, tile_rows: int, config: Any, *others: Any
    ) -> int | None:
        if kernel.fn.__name__ not in _FILL_THEIR_TILES:
            return None
        # Each peer takes one chunk.
        return tile_rows * config.tile_bytes // config.block_rows * (transport.workspace.ranks - 1)

    _count(gather_matmul, "multiply", gathered, usage, stack)
    if backend != "reference":
        _count(implementation("narrowgauge.fused.matmul_reduce", backend), "multiply", reduced, usage, stack)
    _count(norm, "_reduce_norm", normed, usage, stack)
    _count(copy_engine, "_copy", copied, usage, stack)
    _count(staging, "launch", staged, usage, stack)


def _count(
    owner: Any, name: str, measure: Callable[..., int | None], usage: Usage, stack: contextlib.ExitStack
) -> None:
    """Wrap a function, so that each call adds what `measure` makes of its arguments, unless that is None."""
    function = getattr(owner, name)

    def counting(*arguments: Any, **options: Any) -> Any:
        plans.refuse("the judge counts its bytes")
        if usage.is_inside or (size := measure(*arguments, **options)) is None:
            return function(*arguments, **options)
        usage.add(size)
        usage.is_inside = True
        try:
            return function(*arguments, **options)
        finally:
            usage.is_inside = False

    stack.enter_context(mock.patch.object(owner, name, counting))


def _bytes_on_wire(x: Tensor, wire: str | None) -> int:
    return x.nbytes if wire is None else ceil_div(x.numel(), WIRES[wire].length) * WIRES[wire].block_bytes
