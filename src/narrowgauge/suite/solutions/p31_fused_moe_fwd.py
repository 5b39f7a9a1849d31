"""A token visits each of its expert ranks once, and the counts of the exchange stay on the device."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.suite.solutions._expert_mlp import choose_experts, visit_team


@torch.no_grad()
def solution(
    hidden_states: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    gate_proj: nn.Linear,
    up_proj: nn.Linear,
    down_proj: nn.Linear,
    num_experts: int,
    top_k: int,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    ranks = dist.get_world_size(group)
    weights, ids = choose_experts(hidden_states, gate_weight, gate_bias, top_k)
    expert_ranks = ids // (num_experts // ranks)
    return visit_team(hidden_states, weights, expert_ranks, ranks, (gate_proj, up_proj, down_proj), group)
