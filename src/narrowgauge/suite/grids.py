"""The ranks as a grid. With inner size n, rank `o * n + i` has outer index o and inner index i."""

import weakref
from typing import NamedTuple

import torch.distributed as dist


class Grid(NamedTuple):
    inner: dist.ProcessGroup  # n consecutive ranks
    outer: dist.ProcessGroup  # those that share i


_grids: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, Grid]] = weakref.WeakKeyDictionary()


def grid(inner_size: int) -> Grid:
    """All ranks must ask together. The groups are made once."""
    ranks, world = dist.get_world_size(), dist.group.WORLD
    if inner_size < 1 or ranks % inner_size:
        raise ValueError(f"a grid's inner size must divide the {ranks} ranks; got {inner_size}")
    assert world is not None
    if inner_size not in (known := _grids.setdefault(world, {})):
        rows = [list(range(first, first + inner_size)) for first in range(0, ranks, inner_size)]
        columns = [list(range(first, ranks, inner_size)) for first in range(inner_size)]
        known[inner_size] = Grid(*(dist.new_subgroups_by_enumeration(each)[0] for each in (rows, columns)))
    return known[inner_size]


def groups() -> list[dist.ProcessGroup]:
    """All that this rank's grids have."""
    return [group for each in _grids.values() for pair in each.values() for group in pair]
