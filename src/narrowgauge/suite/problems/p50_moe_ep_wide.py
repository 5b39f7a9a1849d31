"""An expert-parallel MoE layer with many distinct experts on each rank: a ragged grouped GEMM.

`hidden_states` is (T, H), with the same T on each of the W ranks of `group` (None for all ranks). The router,
`gate_weight` (E, H) and `gate_bias` (E,) or None, is the same on all; E is `num_experts`. All tensors are
bfloat16. A token x has the probabilities `p = softmax(x @ gate_weight.T + gate_bias)`, and chooses the
`top_k` experts with the largest, which are not renormalized. No choice is close enough for rounding to change
it. No gradient is asked for.

Rank r owns the L = E / W experts from r L on. Their weights are stacked in `nn.Linear`'s layout, without
biases: `gate_proj` and `up_proj` are (L, I, H), and `down_proj` is (L, H, I). Local expert l computes
`down_proj[l] @ (silu(gate_proj[l] @ x) * (up_proj[l] @ x))`.

Each rank returns (T, H): for each of its tokens, the sum over the chosen experts e of `p[e]` times the output
of e. Tokens cross the link to their experts, and the outputs cross back. None is dropped, loads are uneven,
and an expert may get no token. The realistic size chooses 8 of about 128 experts.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, silu

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._experts import draw_routed, route, visit


@torch.no_grad()
def reference(
    hidden_states: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    gate_proj: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    num_experts: int,
    top_k: int,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    def compute(rows: Tensor, counts: Tensor) -> Tensor:
        local = torch.arange(counts.shape[1], device=rows.device)
        order = local.repeat(len(counts)).repeat_interleave(counts.flatten()).argsort(stable=True)
        parts = rows[order].split(counts.sum(0).tolist())
        results = [
            linear(silu(linear(part, gate)) * linear(part, up), down)
            for part, gate, up, down in zip(parts, gate_proj, up_proj, down_proj, strict=True)
        ]
        return torch.cat(results)[order.argsort()]

    weights, ids = route(hidden_states, gate_weight, gate_bias, top_k)
    return visit(hidden_states, weights, ids, len(gate_proj), compute, group)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, width, local, top_k = draw.pick(
        tiny=(76, 136, 72, 3, 2), realistic=(8192, 2048, 768, 128 // draw.ranks, 8)
    )
    experts = local * draw.ranks
    return (
        *draw_routed(draw, tokens, hidden, experts, top_k),
        draw.normal(local, width, hidden, scale=hidden**-0.5),
        draw.normal(local, width, hidden, scale=hidden**-0.5),
        draw.normal(local, hidden, width, scale=width**-0.5),
        experts,
        top_k,
        None,
    )
