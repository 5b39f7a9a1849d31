"""Send tokens to the ranks of their experts, and group them there by expert.

`hidden_states`, in bfloat16, counts as (T, H). `expert_mask` is (E, k, T), and one-hot along its first
dimension. Rank d of `group` owns the L = E / W experts from d L on. The lists `input_splits` and
`output_splits` are the rows that leave for and arrive from each rank, and
`num_global_tokens_per_local_expert`, (W, L), those from each rank for each local expert. All three agree with
the masks. A rank returns:

0. The rows that arrive, by local expert, then source, then token.
1. `routing_map`, (E, T): the mask summed over k.
2. `mapping`: the t of each non-zero (e, t) of that, by e and then t. These are the rows that it sent.
3. `torch.Size([T, H])`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._token_runs import draw_routing, transpose_runs

RULES = Rules(tolerances={0: 0.0, 1: 0.0}, varies=True)


def reference(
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
    mapping = routing_map.nonzero()[:, 1].contiguous()
    rows = Link(group).send(x[mapping], input_splits, output_splits)
    return transpose_runs(rows, num_global_tokens_per_local_expert), routing_map, mapping, x.shape


def inputs(draw: Draw) -> tuple[Any, ...]:
    ids, experts, leaving, arriving, counts, hidden = draw_routing(draw)
    mask = functional.one_hot(ids, experts).permute(2, 1, 0).float().contiguous()
    return draw.normal(len(ids), hidden), mask, experts, leaving, arriving, counts, None
