"""The splits tell the host every size, so it reads none."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._token_runs import transpose_runs


def solution(
    hidden_states: Tensor,
    expert_mask: Tensor,
    num_experts: int,
    input_splits: list[int],
    output_splits: list[int],
    num_global_tokens_per_local_expert: Tensor,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    routing_map = expert_mask.sum(1, dtype=expert_mask.dtype)
    mapping = routing_map.flatten().nonzero_static(size=sum(input_splits))[:, 0] % len(x)
    rows = Kernels(group).send(x.index_select(0, mapping), input_splits, output_splits)
    return transpose_runs(rows, num_global_tokens_per_local_expert), routing_map, mapping, x.shape
