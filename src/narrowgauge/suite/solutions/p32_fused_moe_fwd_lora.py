"""Merging the adapters costs less than applying them to so many rows. A token visits each rank once."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.suite.solutions._expert_mlp import Projection, choose_experts, visit_team


@torch.no_grad()
def solution(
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
    x, ranks = hidden_states.reshape(-1, hidden_states.shape[-1]), dist.get_world_size(group)
    adapted = (
        (gate_proj, lora_gate_A, lora_gate_B),
        (up_proj, lora_up_A, lora_up_B),
        (down_proj, lora_down_A, lora_down_B),
    )
    layers = [Projection(torch.addmm(layer.weight, b, a), layer.bias) for layer, a, b in adapted]
    weights, ids = choose_experts(x, gate_weight, gate_bias, top_k)
    owners = ids // (num_experts // ranks)
    return visit_team(x, weights, owners, ranks, layers, group).view(hidden_states.shape)
