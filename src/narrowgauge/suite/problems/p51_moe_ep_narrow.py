"""An expert-parallel MoE layer with fewer experts than ranks, so that teams of ranks work side by side.

`hidden_states` is (T, H), with the same T on each of the W ranks of `group` (None for all ranks). The router,
`gate_weight` (E, H) and `gate_bias` (E,) or None, is the same on all; E is `num_experts`. All tensors are
bfloat16. A token x has the probabilities `p = softmax(x @ gate_weight.T + gate_bias)`, and chooses the
`top_k` experts with the largest, which are not renormalized. No choice is close enough for rounding to change
it. No gradient is asked for.

Each rank has one MLP of its own, `down_proj(silu(gate_proj(x)) * up_proj(x))`, made of `nn.Linear` modules
with biases: gate and up map H to I, and down maps back.

E divides W, and each run of E consecutive ranks is a team. For the tokens of rank r, expert e is the MLP of
rank `r // E * E + e`. Each rank returns (T, H): for each of its tokens, the sum over the chosen experts e of
`p[e]` times the output of e. No token is dropped, and none leaves its team. Teams need no process groups of
their own: the reference exchanges within `group`, and sends no rows to other teams.

An even W makes two teams, and an odd W makes W teams. So with 1, 2 or 3 ranks each is alone, and no token
crosses the link; 4 ranks are the fewest that exchange any.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._experts import draw_mlp, draw_routed, mlp, route, visit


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
) -> Tensor:
    weights, ids = route(hidden_states, gate_weight, gate_bias, top_k)
    owners = dist.get_rank(group) // num_experts * num_experts + ids
    return visit(hidden_states, weights, owners, 1, lambda x, _: mlp(x, gate_proj, up_proj, down_proj), group)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, width = draw.pick(tiny=(76, 136, 72), realistic=(8192, 4096, 2048))
    experts = 1 if draw.ranks % 2 else draw.ranks // 2
    top_k = 1 if experts < 4 else 2
    routed = draw_routed(draw, tokens, hidden, experts, top_k)
    return *routed, *draw_mlp(draw, hidden, width), experts, top_k, None
