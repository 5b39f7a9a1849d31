"""Counting the bytes that this process sends to other ranks. Unless a meter is on, nothing is computed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from narrowgauge.comm.calls import Call, Ragged
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime import plans

F = TypeVar("F", bound=Callable[..., Any])


class Sender(Protocol):
    """Either transport."""

    rank: int
    ranks: int


@dataclass
class Meter:
    sent: int | None = None
    # Whether more may have gone where it cannot be counted.
    is_partial: bool = False
    # Inside a collective whose bytes are counted already.
    is_inside: bool = False

    def add(self, size: int) -> None:
        if not self.is_inside:
            self.sent = (self.sent or 0) + size


_meters: list[Meter] = []


@contextlib.contextmanager
def metering(meter: Meter) -> Iterator[None]:
    # A launch plan would go past the counts, and those that are refused here must not stay so.
    plans.forget()
    _meters.append(meter)
    try:
        yield
    finally:
        _meters.pop()
        plans.forget()


def counted(measure: Callable[..., int]) -> Callable[[F], F]:
    """For a function that sends. `measure` takes its positional arguments, and may wait for the device."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def counting(*arguments: Any) -> Any:
            if not _meters or (meter := _meters[-1]).is_inside:
                return function(*arguments)
            plans.refuse("its bytes are counted")
            meter.is_inside = True
            try:
                if _is_capturing():
                    # A wait would end the capture, and the bytes leave only in replays.
                    meter.is_partial = True
                else:
                    meter.sent = (meter.sent or 0) + measure(*arguments)
                return function(*arguments)
            finally:
                meter.is_inside = False

        return cast(F, counting)

    return decorate


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def notice_kernel() -> None:
    """One that can reach a peer."""
    if _meters and not _meters[-1].is_inside:
        _meters[-1].is_partial = True


def bytes_leaving(name: str, size: int, ranks: int, is_source: bool = False) -> int:
    """The least that a collective must send for an input of `size` bytes, whichever algorithm carries it."""
    if name in ("all_gather", "broadcast"):
        return size * (ranks - 1) if is_source or name == "all_gather" else 0
    return (size - size // ranks) * (2 if name == "all_reduce" else 1)


def bytes_on_wire(elements: int, itemsize: int, wire: str | None) -> int:
    if wire is None:
        return elements * itemsize
    return ceil_div(elements, WIRES[wire].length) * WIRES[wire].block_bytes


def of_dense(transport: Sender, x: Tensor, call: Call) -> int:
    name, size = call._replace(part_of=None).name, bytes_on_wire(x.numel(), x.itemsize, call.wire)
    return bytes_leaving(name, size, transport.ranks, transport.rank == call.src)


def of_ragged(transport: Sender, x: Tensor, splits: Tensor, capacity: int, call: Ragged) -> int:
    messages = [x[: max(0, rows)] for rank, rows in enumerate(splits.tolist()) if rank != transport.rank]
    return sum(bytes_on_wire(each.numel(), x.itemsize, call.wire) for each in messages)
