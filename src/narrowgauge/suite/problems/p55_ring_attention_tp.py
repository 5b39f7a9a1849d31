"""An attention layer under both context and tensor parallelism.

Each of the T ranks of `tp_group` has h = `num_heads / T` heads, and they share `hidden_states`, (B, S, H).
`w_qkv` is (3 h D, H) and `w_o` is (H, h D), shared within `cp_group`. All are bfloat16.
`hidden_states @ w_qkv.T`, as (B, S, 3, h, D), gives q, k and v for problem 54 over `cp_group`. A rank returns
the joined heads times `w_o.T`, summed over `tp_group`.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ring import Ring, draw_sizes, pairs


def reference(
    hidden_states: Tensor,
    w_qkv: Tensor,
    w_o: Tensor,
    num_heads: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    tp_group: dist.ProcessGroup | None = None,
    cp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    tensor, ring = Link(tp_group), Ring(Link(cp_group), softmax_scale, causal)
    return tensor.sum(ring.layer(hidden_states, w_qkv, w_o, num_heads // tensor.size))


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    hidden, size = heads * width, pairs(draw)
    piece, place = divmod(draw.rank, size)
    grid = draw.grid(size)
    x = draw.normal(draw.ranks // size, batch, tokens, hidden, shared=True)[piece]
    w_qkv, w_o = (
        draw.normal(size, *shape, scale=hidden**-0.5, shared=True)[place]
        for shape in ((3 * hidden // size, hidden), (hidden, hidden // size))
    )
    return x, w_qkv, w_o, heads, None, True, grid.inner, grid.outer
