"""Problem 36, for queries, keys and values that are packed together.

The last dimension of `qkv_tensor`, in bfloat16, counts as (3, P). Each of the W ranks of `group` cuts P into
W equal parts. Rank r joins all ranks' part r along `seq_dim`, and keeps the first `unpadded_dim_size`
positions, unless that is None, 0 or a multiple of W. The result ends in (3, P / W), which is flattened if
`restore_shape`. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import MOVES, draw_sizes, scatter_packed

RULES = MOVES


def reference(
    qkv_tensor: Tensor,
    seq_dim: int,
    group: dist.ProcessGroup | None = None,
    unpadded_dim_size: int | None = None,
    restore_shape: bool = True,
) -> Tensor:
    return scatter_packed(Link(group), qkv_tensor, seq_dim, unpadded_dim_size, restore_shape)


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    length = tokens * draw.ranks - (draw.ranks > 1)
    return draw.normal(batch, tokens, 3 * heads * width), 1, None, length, True
