"""Each token gathers its rows and adds them in float32, so there are no atomics."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.moe.kernels import kernels
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._token_runs import transpose_runs


def solution(
    expert_outputs: Tensor,
    routing_weights: Tensor,
    selected_experts: Tensor,
    num_experts: int,
    input_splits: list[int],
    output_splits: list[int],
    num_global_tokens_per_local_expert: Tensor,
    routing_map: Tensor,
    local_input_permutation_mapping: Tensor,
    org_hidden_states_shape: torch.Size,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    rows = transpose_runs(expert_outputs.contiguous(), num_global_tokens_per_local_expert.T)
    rows = Kernels(group).send(rows, output_splits, input_splits)
    row_of_pair = routing_map.bool().flatten().cumsum(0).view(routing_map.shape).T - 1
    index = row_of_pair.gather(1, selected_experts)
    # Slots that name one expert share a row, which the first of them reads with all their weights.
    is_same = index[:, :, None] == index[:, None, :]
    weights = rows.new_empty(len(rows), dtype=torch.float32)
    weights[index] = (is_same * routing_weights[:, None, :]).sum(2, dtype=torch.float32)
    out = rows.new_empty(org_hidden_states_shape)
    index = index.masked_fill(is_same.tril(-1).any(2), -1).contiguous()
    kernels(choose_backend(rows.device)).sum_rows([rows], index, out, weights)
    return out
