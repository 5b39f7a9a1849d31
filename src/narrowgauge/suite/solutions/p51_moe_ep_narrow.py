"""All teams share one dispatch on the whole group, in which tokens name only their own team's ranks."""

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
    weights, ids = choose_experts(hidden_states, gate_weight, gate_bias, top_k)
    return visit_team(hidden_states, weights, ids, num_experts, (gate_proj, up_proj, down_proj), group)
