"""One kernel routes and assigns the rows. Filling them and the weighted sum are then one gather each."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from narrowgauge.core.backend import choose_backend
from narrowgauge.moe.kernels import kernels
from narrowgauge.suite.problems.p49_moe_ep_balanced import reference
from narrowgauge.suite.solutions._expert_mlp import apply_mlp
from narrowgauge.suite.solutions._link import Kernels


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
    capacity: int | None = None,
) -> Tensor:
    x, layers = hidden_states, (gate_proj, up_proj, down_proj)
    if (backend := choose_backend(x.device)) == "reference":
        return reference(x, gate_weight, gate_bias, *layers, num_experts, top_k, group, capacity)
    if not len(x):
        # A spare row would repeat a token that is not there. No other rank has tokens either.
        return x.new_empty(x.shape)
    from narrowgauge.suite.solutions._expert_rows import assign_rows

    link = Kernels(group)
    assigned = assign_rows(linear(x, gate_weight, gate_bias), top_k, len(x) if capacity is None else capacity)
    rows = x.new_empty((len(assigned.tokens), x.shape[1]))
    kernels(backend).gather_rows(x, assigned.tokens, rows)
    rows = link.swap(apply_mlp(link.swap(rows, 0, 0), layers), 0, 0)
    out = x.new_empty(x.shape)
    kernels(backend).sum_rows([rows], assigned.of_token, out, assigned.weights)
    return out
