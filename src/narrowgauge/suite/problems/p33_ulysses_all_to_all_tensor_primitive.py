"""An all-to-all that changes which dimension is sharded.

Each of the W ranks of `group` cuts x, in bfloat16, into W equal parts along `scatter_dim`. Rank r returns all
ranks' part r, joined along `gather_dim`. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import MOVES, draw_sizes

RULES = MOVES


def reference(x: Tensor, scatter_dim: int, gather_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return Link(group).swap(x, scatter_dim, gather_dim)


def inputs(draw: Draw) -> tuple[Any, ...]:
    return draw.normal(*draw_sizes(draw)), 2, 1, None
