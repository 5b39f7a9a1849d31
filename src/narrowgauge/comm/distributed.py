"""The transport for any group: torch.distributed's collectives, with our checks and narrow payloads."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.comm import faults, traffic, wire
from narrowgauge.comm.calls import Call, Ragged, make_tag
from narrowgauge.comm.hosts import Hosts
from narrowgauge.comm.views import as_flat
from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.runtime.compat.distributed import all_gather_single, reduce_scatter_single
from narrowgauge.runtime.plans import refuse


class GroupState(Protocol):
    """What this transport reads of a rank's state in a process group."""

    rank: int
    size: int
    timeout: float
    hosts: Hosts
    device_types: list[str] | None

    @property
    def group(self) -> dist.ProcessGroup | None: ...


class Distributed:
    """The hosts compare each call's tag first: NCCL and gloo hang or return garbage on a mismatch."""

    def __init__(self, member: GroupState) -> None:
        refuse("its group uses torch.distributed")
        self._member, self.rank, self.ranks = member, member.rank, member.size

    @traffic.counted(traffic.of_dense)
    def dense(self, x: Tensor, call: Call) -> Tensor:
        # Autograd forbids changing an op's result in place if it is a view.
        return self._dense(x, call).detach()

    def _dense(self, x: Tensor, call: Call) -> Tensor:
        ranks = self.ranks
        with self._agreeing_on(x, make_tag(call.name, x.dtype, x.shape, call)):
            if call.src is not None:
                out = x.clone(memory_format=torch.contiguous_format)
                dist.broadcast(_as_bytes(out), group=self._member.group, group_src=call.src)
                return out
            if call.name == "all_reduce":
                return self._all_reduce(x, call)
            shape = call.chunk_shape(x.shape, ranks)
            if call.scatter_dim is None:
                chunks = x.reshape(1, x.numel())
            else:
                chunks = x.unflatten(call.scatter_dim, (ranks, shape[call.scatter_dim]))
                chunks = chunks.movedim(call.scatter_dim, 0).reshape(ranks, math.prod(shape))
            if call.gather_dim is None:
                return self._reduce_scatter(chunks, call).to(x.dtype).reshape(shape).clone()
            chunks = self._exchange(chunks, call.wire).to(x.dtype).reshape(ranks, *shape)
            return chunks.movedim(0, call.gather_dim).reshape(call.result_shape(x.shape, ranks)).contiguous()

    @traffic.counted(traffic.of_ragged)
    def ragged(self, x: Tensor, splits: Tensor, capacity: int, call: Ragged) -> tuple[Tensor, Tensor]:
        member, width, wire_name = self._member, math.prod(x.shape[1:]), call.wire
        x = x.expand(member.size, *x.shape).flatten(0, 1) if call.gathers else x
        with self._agreeing_on(x, make_tag(call.name, x.dtype, x.shape[1:], call)):
            table = member.hosts.exchange([*splits.tolist(), len(x), capacity], member.timeout)
            _check_splits(table)
            sent, received = table[member.rank][:-2], [entry[member.rank] for entry in table]
            out = x.new_zeros((capacity, *x.shape[1:]))
            source, target = x[: sum(sent)].flatten(), out[: sum(received)].flatten()
            sent_sizes, sizes = ([rows * width for rows in counts] for counts in (sent, received))
            if wire_name is None:
                incoming, outgoing = (
                    [size * x.itemsize for size in counts] for counts in (sizes, sent_sizes)
                )
                dist.all_to_all_single(_as_bytes(target), _as_bytes(source), incoming, outgoing, member.group)
            else:
                self._exchange_narrow(source.split(sent_sizes), target.split(sizes), wire_name)
            return out, splits.new_tensor(received)

    @traffic.counted(lambda self, x, sent, *_: x.nbytes - x[: sent[self.rank]].nbytes)
    def swap_rows(self, x: Tensor, sent: list[int], out: Tensor, received: list[int], tag: int) -> None:
        """For splits that the hosts know already."""
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        incoming, outgoing = ([rows * row_bytes for rows in counts] for counts in (received, sent))
        with self._agreeing_on(x, tag):
            dist.all_to_all_single(_as_bytes(out), _as_bytes(x), incoming, outgoing, self._member.group)

    @contextlib.contextmanager
    def _agreeing_on(self, x: Tensor, tag: int) -> Iterator[None]:
        if x.device.type not in (kinds := self._member.device_types or [x.device.type]):
            raise ValueError(f"the group's back ends need tensors on {' or '.join(kinds)}; got {x.device}")
        hosts, timeout, started = self._member.hosts, self._member.timeout, time.monotonic()
        hosts.compare(tag, timeout)
        try:
            yield
        except (faults.CommError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise hosts.blame(error, started, timeout) from error

    def _all_reduce(self, x: Tensor, call: Call) -> Tensor:
        ranks = self.ranks
        if _is_native(x, call):
            out = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(out, group=self._member.group)
            return out.div_(ranks) if call.op == "avg" else out
        chunk_size = round_up(ceil_div(x.numel(), ranks), 128)
        padded = torch.nn.functional.pad(x.flatten(), (0, ranks * chunk_size - x.numel()))
        reduced = self._reduce_scatter(padded.view(ranks, chunk_size), call)
        gathered = self._exchange(reduced[None].to(reduced.dtype if call.wire else x.dtype), call.wire)
        return gathered.flatten()[: x.numel()].to(x.dtype, copy=True).view(x.shape)

    def _reduce_scatter(self, chunks: Tensor, call: Call) -> Tensor:
        if _is_native(chunks, call):
            total = chunks.new_empty(chunks.shape[1])
            reduce_scatter_single(total, chunks.contiguous().flatten(), group=self._member.group)
        elif call.op in ("max", "min"):
            # Back ends differ on NaN.
            return (torch.amax if call.op == "max" else torch.amin)(self._exchange(chunks, call.wire), 0)
        else:
            total, *others = self._exchange(chunks, call.wire).float()
            for other in others:
                total = total + other
        return total / self.ranks if call.op == "avg" else total

    def _exchange(self, chunks: Tensor, wire_name: str | None) -> Tensor:
        """All-gather one chunk, or all-to-all a chunk for each rank. With a wire, the result is float32."""
        sent = chunks if wire_name is None else wire.encode(chunks, wire_name)
        received = sent.new_empty((self.ranks, *sent.shape[1:]))
        collective = all_gather_single if len(sent) == 1 else dist.all_to_all_single
        collective(_as_bytes(received), _as_bytes(sent), group=self._member.group)
        return received if wire_name is None else wire.decode(received, wire_name, chunks.shape[1])

    def _exchange_narrow(
        self, sources: tuple[Tensor, ...], targets: tuple[Tensor, ...], wire_name: str
    ) -> None:
        sent = [wire.encode(source[None], wire_name)[0] for source in sources]
        counts = [ceil_div(len(target), wire.WIRES[wire_name].length) for target in targets]
        received = sent[0].new_empty((sum(counts), sent[0].shape[1]))
        dist.all_to_all_single(received, torch.cat(sent), counts, [*map(len, sent)], group=self._member.group)
        for target, packed in zip(targets, received.split(counts), strict=True):
            target.copy_(wire.decode(packed[None], wire_name, len(target))[0])


def _is_native(x: Tensor, call: Call) -> bool:
    """In float16, a partial sum could overflow where the result does not."""
    return call.wire is None and call.op in ("sum", "avg") and x.dtype != torch.float16


def _as_bytes(x: Tensor) -> Tensor:
    """A view, if x is contiguous. Back ends do not know every dtype."""
    return as_flat(x.contiguous(), torch.uint8)


def _check_splits(table: list[list[int]]) -> None:
    """Each entry holds a rank's splits, rows and capacity."""
    for rank, (*splits, rows, _) in enumerate(table):
        if min(splits) < 0 or sum(splits) > rows:
            raise faults.bad_splits(rank)
    for rank, entry in enumerate(table):
        if (needed := sum(other[rank] for other in table)) > entry[-1]:
            raise faults.overflow(rank, needed)
