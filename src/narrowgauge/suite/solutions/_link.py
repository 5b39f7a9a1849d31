"""The references' exchanges on our collectives. A rank that is alone moves nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems._link import Link


class Kernels(Link):
    def stack(self, x: Tensor) -> Tensor:
        return self.join(x[None])

    def join(self, x: Tensor, dim: int = 0) -> Tensor:
        return x if self.size == 1 else comm.all_gather(x, dim=dim, group=self.group)

    def join_rows(self, x: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        if self.size == 1:
            return x
        return comm.all_gather_v(x, capacity=sum(counts or self.share(len(x), x.device)), group=self.group)[0]

    def share(self, numbers: int | Sequence[int], device: torch.device) -> list[Any]:
        return [numbers] if self.size == 1 else super().share(numbers, device)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else comm.all_reduce(x, group=self.group)

    def swap(self, x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
        if self.size == 1:
            return x
        return comm.all_to_all(x, scatter_dim=scatter_dim, gather_dim=gather_dim, group=self.group)

    def send(self, rows: Tensor, leaving: Sequence[int] | None, arriving: Sequence[int] | None) -> Tensor:
        if self.size == 1:
            return rows
        counts = leaving or [len(rows) // self.size] * self.size
        splits = torch.tensor(counts).to(rows.device, non_blocking=True)
        capacity = len(rows) if arriving is None else sum(arriving)
        return comm.all_to_all_v(rows, splits, capacity=capacity, group=self.group)[0]

    def shift(self, x: Tensor, step: int = 1) -> Tensor:
        return x if step % self.size == 0 else comm.ring_shift(x, shift=step, group=self.group)
