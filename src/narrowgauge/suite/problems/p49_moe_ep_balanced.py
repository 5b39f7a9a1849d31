"""An expert-parallel MoE layer with one expert on each rank, and a static capacity.

`hidden_states` is (T, H), with the same T on each of the W ranks of `group` (None for all ranks). The router,
`gate_weight` (E, H) and `gate_bias` (E,) or None, is the same on all; E is `num_experts`. All tensors are
bfloat16. A token x has the probabilities `p = softmax(x @ gate_weight.T + gate_bias)`, and chooses the
`top_k` experts with the largest, which are not renormalized. No choice is close enough for rounding to change
it. No gradient is asked for.

Each rank has one MLP of its own, `down_proj(silu(gate_proj(x)) * up_proj(x))`, made of `nn.Linear` modules
with biases: gate and up map H to I, and down maps back. It is expert r on rank r, so E = W.

Each expert has `capacity` slots for each rank. They go to the first tokens of that rank, in order, that chose
it. For any later token the expert is dropped: it adds nothing, and the token's other weights stay as they
are. None means T slots, which drops nothing. The inputs give 7/8 of an even share, `T * top_k / E`, so tokens
are always dropped, while an unpopular expert has slots to spare.

Each rank returns (T, H): for each of its tokens, the sum of `p[e]` times the output of e, over the chosen
experts that have a slot for it. Every exchange has a fixed size, spare slots included, and no count may reach
the host.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._experts import draw_mlp, draw_routed, mlp, route
from narrowgauge.suite.problems._joins import exchange

RULES = Rules(stays_on_device=True)


@torch.no_grad()
def reference(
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
    tokens, hidden = hidden_states.shape
    capacity = tokens if capacity is None else capacity
    weights, ids = route(hidden_states, gate_weight, gate_bias, top_k)
    places = ids.new_zeros(num_experts, tokens).scatter_(0, ids.T, 1).cumsum(1).gather(0, ids.T).T - 1
    is_kept, slots = places < capacity, ids * capacity + places

    # Dropped tokens land in one more row, which is not sent.
    rows = hidden_states.new_zeros(num_experts * capacity + 1, hidden)
    rows[slots.where(is_kept, num_experts * capacity)] = hidden_states[:, None]
    rows = exchange(rows[:-1], group)
    rows = exchange(mlp(rows, gate_proj, up_proj, down_proj), group)
    return (rows[slots.where(is_kept, 0)] * weights.where(is_kept, 0)[..., None]).sum(1)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, width = draw.pick(tiny=(140, 136, 72), realistic=(32768, 2048, 768))
    experts, top_k = draw.ranks, 1 if draw.ranks < 4 else 2
    capacity = max(tokens * top_k * 7 // (8 * experts), 1)
    routed = draw_routed(draw, tokens, hidden, experts, top_k)
    return *routed, *draw_mlp(draw, hidden, width), experts, top_k, None, capacity
