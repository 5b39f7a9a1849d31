"""An all-gather by copy engine, on a side stream, with a flag for each finished chunk."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm import api, traffic
from narrowgauge.comm.control import member_of
from narrowgauge.comm.views import as_flat
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_integer
from narrowgauge.runtime.compat.distributed import write_word

if TYPE_CHECKING:
    from narrowgauge.comm.symmetric.transport import Symmetric


class Gathering:
    """`progress[r, c]`, an int32, turns from 0 to 1 once chunk c of rank r's rows is in `out`."""

    def __init__(
        self,
        x: Tensor,
        out: Tensor,
        progress: Tensor,
        group: ProcessGroup | None,
        done: torch.cuda.Event | None = None,
    ) -> None:
        self.out, self.progress = out, progress
        self._x, self._group, self._done = x, group, done

    def wait(self) -> Tensor:
        """Make the current stream wait for all of `out`, and return it with x's gradient attached."""
        if self._done is not None:
            self._done.wait(torch.cuda.current_stream(self.out.device))
        return _Gathered.apply(self._x, self)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gathering: Gathering) -> Tensor:
        ctx.group = gathering._group
        return gathering.out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return api.reduce_scatter(grad, group=ctx.group), None


@torch.compiler.disable
def start_all_gather(x: Tensor, *, chunks: int = 1, group: ProcessGroup | None = None) -> Gathering:
    """Start gathering the ranks' rows, this rank's own first. Leave x unchanged until the result's `wait()`.

    Args:
        chunks: Equal parts of each rank's rows, each with its own flag.
    """
    api.check_input(x)
    check_integer("chunks", chunks, 1, 1024)
    if x.dim() == 0 or len(x) % chunks:
        raise ValueError(f"chunks={chunks} must divide the rows of x; got {tuple(x.shape)}")
    member = member_of(group)
    transport = member.kernels(x.device, choose_backend(x.device))
    progress = x.new_zeros((member.size, chunks), dtype=torch.int32)
    if transport is None:
        return Gathering(x, api.all_gather(x.detach(), group=group), progress.fill_(1), group)
    source = transport.prepare(x.detach().resolve_conj().resolve_neg())
    out = source.tensor.new_empty((member.size * len(x), *x.shape[1:]))
    tag = transport.make_tag("start_all_gather", x.dtype, x.shape, chunks, source.identity)
    with _on_side_stream(source.tensor, out, progress, member.rank) as done:
        _copy(transport, source.tensor, out, progress, tag)
    return Gathering(x, out, progress, group, done)


@traffic.counted(lambda transport, x, *_: x.nbytes * (transport.ranks - 1))
def _copy(transport: "Symmetric", x: Tensor, out: Tensor, progress: Tensor, tag: int) -> None:
    """An ordinary tensor goes through the workspace, as much at a time as fits."""
    space, size, chunks = transport.workspace, x.nbytes, progress.shape[1]
    own, whole = as_flat(x, torch.uint8), as_flat(out, torch.uint8)
    allocation, _ = space.find(x)
    offset = int(x.storage_offset()) * x.itemsize
    sources = space.buffers() if allocation is None else [view[offset:] for view in allocation.views]
    chunk = size // chunks
    for start in range(0, max(size, 1), len(sources[0]) or 1):
        end = min(start + len(sources[0]), size)
        if allocation is None:
            transport.barrier(tag, whole)
            sources[space.rank][: end - start].copy_(own[start:end])
        transport.barrier(tag, whole)
        # Each rank starts at another peer, so that no link has two readers.
        for peer in [*range(space.rank, space.ranks), *range(space.rank)]:
            for index in range(chunks):
                first, last = max(start, index * chunk), min(end, (index + 1) * chunk)
                if first < last:
                    whole[peer * size :][first:last].copy_(sources[peer][first - start : last - start])
                if start < (index + 1) * chunk <= end or not size:
                    _set_flag(progress, peer * chunks + index)
    transport.barrier(tag, whole)


def _set_flag(progress: Tensor, index: int) -> None:
    if progress.is_cuda:
        write_word(progress.view(-1).view(torch.uint32), index, 1)
    else:
        progress.view(-1)[index] = 1


@contextlib.contextmanager
def _on_side_stream(x: Tensor, out: Tensor, progress: Tensor, rank: int) -> Iterator[torch.cuda.Event | None]:
    """Run the block on a side stream, and yield the event recorded after it."""
    if not x.is_cuda:
        yield None
        return
    side, done = _side_stream(x.device, rank), torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream(x.device))
    for tensor in (x, out, progress):
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        yield done
        done.record()


@functools.cache
def _side_stream(device: torch.device, rank: int) -> torch.cuda.Stream:
    """By rank, for ranks that are streams of one process."""
    return torch.cuda.Stream(device)
