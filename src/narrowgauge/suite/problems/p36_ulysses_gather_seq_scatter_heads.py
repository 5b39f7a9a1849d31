"""Exchange a share of the sequence for a share of the heads, and drop the sequence's padding.

Each of the W ranks of `group` cuts x, in bfloat16, into W equal parts along the dimension `head_dim`. Rank r
joins all ranks' part r along `seq_dim`, and keeps the first `unpadded_dim_size` positions, unless that is 0
or a multiple of W. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import MOVES, draw_sizes, trim

RULES = MOVES


def reference(
    x: Tensor, seq_dim: int, head_dim: int, group: dist.ProcessGroup | None = None, unpadded_dim_size: int = 0
) -> Tensor:
    link = Link(group)
    return trim(link, link.swap(x, head_dim, seq_dim), seq_dim, unpadded_dim_size)


def inputs(draw: Draw) -> tuple[Any, ...]:
    sizes = draw_sizes(draw)
    return draw.normal(*sizes), 1, 2, None, sizes[1] * draw.ranks - (draw.ranks > 1)
