"""A group's exchanges, on torch.distributed. A result may share memory with an argument."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._joins import exchange, joined, stacked


class Link:
    """W is the group's size, and r this rank's place in it. None stands for all ranks."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def stack(self, x: Tensor) -> Tensor:
        """All ranks' tensors, along a new first dimension."""
        return stacked(x, self.group)

    def join(self, x: Tensor, dim: int = 0) -> Tensor:
        return joined(x, dim % x.dim(), self.group)

    def join_rows(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Their numbers may differ by rank. Unless they are given, the host reads them."""
        counts = counts or self.share(len(x), x.device)
        padded = x.new_empty(max(counts), *x.shape[1:])
        padded[: len(x)] = x
        return torch.cat([rows[:count] for rows, count in zip(self.stack(padded), counts, strict=True)])

    def share(self, numbers: int | Sequence[int], device: torch.device) -> list[Any]:
        """Each rank's, on the host."""
        return self.stack(torch.tensor(numbers, device=device)).tolist()

    def sum(self, x: Tensor) -> Tensor:
        """It may overwrite x."""
        dist.all_reduce(x := x.contiguous(), group=self.group)
        return x

    def swap(self, x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
        """Cut x into W equal parts along one dimension, and join all ranks' part r along the other."""
        scatter_dim, gather_dim = scatter_dim % x.dim(), gather_dim % x.dim()
        parts = x.unflatten(scatter_dim, (self.size, -1)).movedim(scatter_dim, 0)
        return self.send(parts, None, None).movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)

    def send(self, rows: Tensor, leaving: Sequence[int] | None, arriving: Sequence[int] | None) -> Tensor:
        """Consecutive runs of rows go to each rank, and are joined by source. None stands for equal runs."""
        flat = rows.contiguous().view(len(rows), math.prod(rows.shape[1:])).view(torch.uint8)
        splits = (list(counts) if counts else None for counts in (leaving, arriving))
        arrived = exchange(flat, self.group, *splits)
        return arrived.view(rows.dtype).view(len(arrived), *rows.shape[1:])

    def announce(self, counts: Tensor) -> tuple[list[int], list[int]]:
        """From the rows that leave for each rank, `send`'s two lists."""
        leaving, arriving = torch.stack([counts, self.swap(counts, 0, 0)]).tolist()
        return leaving, arriving

    def shift(self, x: Tensor, step: int = 1) -> Tensor:
        """Round the ring: the result is the tensor of rank `r - step`."""
        if step % self.size == 0:
            return x
        out, group = x.new_empty(x.shape), self.group or dist.group.WORLD
        transfers = [
            dist.P2POp(dist.isend, x.contiguous(), group=group, group_peer=(self.rank + step) % self.size),
            dist.P2POp(dist.irecv, out, group=group, group_peer=(self.rank - step) % self.size),
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        return out

    def halos(self, to_next: Tensor, to_previous: Tensor) -> tuple[Tensor, Tensor]:
        """What the rank before and the rank after send here. Past either end, that is zeros."""
        before, after = self.shift(to_next), self.shift(to_previous, -1)
        return (
            torch.zeros_like(before) if self.rank == 0 else before,
            torch.zeros_like(after) if self.rank == self.size - 1 else after,
        )


def wide(x: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
