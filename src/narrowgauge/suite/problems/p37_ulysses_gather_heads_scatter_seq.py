"""Exchange a share of the heads for a share of the sequence.

Each of the W ranks of `group` pads x, in bfloat16, with zeros along `seq_dim` up to a multiple of W, and cuts
it there into W equal parts. Rank r returns all ranks' part r, padding included, joined along the dimension
`head_dim`. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import MOVES, draw_sizes, scatter_sequence

RULES = MOVES


def reference(x: Tensor, seq_dim: int, head_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return scatter_sequence(Link(group), x, seq_dim, head_dim)


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    return draw.normal(batch, tokens * draw.ranks - (draw.ranks > 1), heads // draw.ranks, width), 1, 2, None
