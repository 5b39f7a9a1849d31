"""Attention layers under both context and pipeline parallelism.

A stage is problem 55's layer with all heads, over `cp_group`, whose ranks share the weights. The first rank
of `pp_group` starts from its `hidden_states`. Each later one starts from the result of the rank before it,
and uses its own `hidden_states` only for the shape and dtype. Every rank returns its own stage's result. None
for `pp_group` means one stage.
"""

from typing import Any

import torch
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
    cp_group: dist.ProcessGroup | None = None,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    stage, stages = (0, 1) if pp_group is None else (pp_group.rank(), pp_group.size())
    x = hidden_states
    if stage > 0:
        dist.recv(x := torch.empty_like(x), group=pp_group, group_src=stage - 1)
    out = Ring(Link(cp_group), softmax_scale, causal).layer(x, w_qkv, w_o, num_heads)
    if stage < stages - 1:
        dist.send(out, group=pp_group, group_dst=stage + 1)
    return out


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    hidden, stages = heads * width, pairs(draw)
    stage = draw.rank * stages // draw.ranks
    grid = draw.grid(draw.ranks // stages)
    w_qkv, w_o = (
        draw.normal(stages, rows, hidden, scale=hidden**-0.5, shared=True)[stage]
        for rows in (3 * hidden, hidden)
    )
    return draw.normal(batch, tokens, hidden), w_qkv, w_o, heads, None, True, grid.inner, grid.outer
