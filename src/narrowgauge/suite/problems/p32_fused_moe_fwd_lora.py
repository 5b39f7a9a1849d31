"""Problem 31's expert-parallel layer, with a LoRA adapter on each projection.

`hidden_states` counts as (T, H), and the result has its shape. All tensors are bfloat16. A token x has the
probabilities `p = softmax(x @ gate_weight.T + gate_bias)`, and chooses the `top_k` experts with the largest,
which are not renormalized. No choice is close enough for rounding to change it. No gradient is asked for.

Rank d of `group` owns the d-th of W equal runs of the `num_experts` experts, which all are that rank's MLP:
`down(silu(gate(x)) * up(x))`. Each projection is its `nn.Linear` plus `z @ A.T @ B.T`, with no scale. A
token's result is the sum over its experts e of `p[e]` times the output of e's owner.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._experts import draw_mlp, draw_routed, route, visit


@torch.no_grad()
def reference(
    hidden_states: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    gate_proj: nn.Linear,
    up_proj: nn.Linear,
    down_proj: nn.Linear,
    lora_gate_A: Tensor,
    lora_gate_B: Tensor,
    lora_up_A: Tensor,
    lora_up_B: Tensor,
    lora_down_A: Tensor,
    lora_down_B: Tensor,
    num_experts: int,
    top_k: int,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    def mlp(rows: Tensor, _: Tensor) -> Tensor:
        gate = gate_proj(rows) + rows @ lora_gate_A.T @ lora_gate_B.T
        hidden = functional.silu(gate) * (up_proj(rows) + rows @ lora_up_A.T @ lora_up_B.T)
        return down_proj(hidden) + hidden @ lora_down_A.T @ lora_down_B.T

    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    weights, ids = route(x, gate_weight, gate_bias, top_k)
    owners = ids // (num_experts // dist.get_world_size(group))
    return visit(x, weights, owners, 1, mlp, group).view(hidden_states.shape)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, width, rank = draw.pick(tiny=(36, 72, 40, 8), realistic=(4096, 4096, 2048, 16))
    local, top_k = draw.pick(tiny=(3, 2), realistic=(64 // draw.ranks, 8))
    routed = draw_routed(draw, tokens, hidden, local * draw.ranks, top_k)
    factors = []
    for inputs, outputs in ((hidden, width), (hidden, width), (width, hidden)):
        factors += [
            draw.normal(rank, inputs, scale=inputs**-0.5),
            draw.normal(outputs, rank, scale=0.5 * rank**-0.5),
        ]
    return *routed, *draw_mlp(draw, hidden, width), *factors, local * draw.ranks, top_k, None
