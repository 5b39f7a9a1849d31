import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import moe
from narrowgauge.comm.members import resolve_group
from narrowgauge.suite.solutions._expert_mlp import choose_experts


@torch.no_grad()
def solution(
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
    group = resolve_group(group)
    weights, ids = choose_experts(hidden_states, gate_weight, gate_bias, top_k)
    layer = (hidden_states, ids, weights, (gate_proj, up_proj), down_proj)
    if group.size() == 1:
        return moe.experts(*layer, recipe="bf16")
    # The worst case for these tokens. The default is the worst case for those of the group's first call.
    capacity = group.size() * len(hidden_states) * min(top_k, num_experts // group.size())
    return moe.experts(*layer, recipe="bf16", group=group, capacity=max(capacity, 1))
