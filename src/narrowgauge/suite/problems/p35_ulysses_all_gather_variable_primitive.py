"""Gather a sequence whose shards have different lengths.

Every rank of `group` returns all ranks' x, in bfloat16, joined along `gather_dim` in rank order. Only that
dimension differs by rank, and no rank is told the others' sizes. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import MOVES, draw_sizes

RULES = MOVES


def reference(x: Tensor, gather_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return Link(group).join_rows(x.movedim(gather_dim, 0)).movedim(0, gather_dim).contiguous()


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    return draw.normal(batch, tokens + 5 * draw.rank % 7, heads, width), 1, None
