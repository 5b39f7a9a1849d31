"""Return the experts' outputs to their tokens, and add them up: the way back from problem 28.

`expert_outputs`, in bfloat16, has a row for each that 28 returned, in that order. The splits and counts are
those that 28 took, and `routing_map`, `local_input_permutation_mapping` and `org_hidden_states_shape` are its
other results. `selected_experts` and `routing_weights` are (T, k). A rank returns (T, H): for each token, the
sum over its slots of the weight times that expert's output for it.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._token_runs import draw_routing, transpose_runs

RULES = Rules(varies=True)


def reference(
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
    rows = transpose_runs(expert_outputs, num_global_tokens_per_local_expert.T)
    rows = Link(group).send(rows, output_splits, input_splits)
    weights = routing_weights.new_zeros(routing_map.shape)
    weights.scatter_add_(0, selected_experts.T, routing_weights.T)
    rows = rows * weights[routing_map.bool()][:, None]
    return rows.new_zeros(org_hidden_states_shape).index_add_(0, local_input_permutation_mapping, rows)


def inputs(draw: Draw) -> tuple[Any, ...]:
    ids, experts, leaving, arriving, counts, hidden = draw_routing(draw)
    routing_map = functional.one_hot(ids, experts).sum(1).T.float().contiguous()
    sent = (routing_map, routing_map.nonzero()[:, 1].contiguous(), torch.Size([len(ids), hidden]))
    weights = draw.normal(*ids.shape).softmax(1)
    return draw.normal(sum(arriving), hidden), weights, ids, experts, leaving, arriving, counts, *sent, None
