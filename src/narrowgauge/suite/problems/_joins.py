"""All-gathers and all-to-alls. Equal tensors travel as flat bytes, which every back end takes."""

import torch
import torch.distributed as dist
from torch import Tensor


def stacked(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """All ranks' tensors, along a new first dimension."""
    out = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather_into_tensor(_bytes(out), _bytes(x), group)
    return out


def joined(x: Tensor, dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """All ranks' tensors, along a dimension that they have."""
    return stacked(x, group).movedim(0, dim).flatten(dim, dim + 1)


def swapped(x: Tensor) -> Tensor:
    """Slice j of the result is slice r of rank j's tensor, on rank r."""
    out = x.new_empty(x.shape)
    dist.all_to_all_single(_bytes(out), _bytes(x))
    return out


def exchange(
    rows: Tensor,
    group: dist.ProcessGroup | None,
    leaving: list[int] | None = None,
    arriving: list[int] | None = None,
) -> Tensor:
    """An all-to-all of runs of rows. Without counts for each rank, the parts are equal."""
    arrived = rows.new_empty((len(rows) if arriving is None else sum(arriving), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows, arriving, leaving, group=group)
    return arrived


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(-1).view(torch.uint8)
