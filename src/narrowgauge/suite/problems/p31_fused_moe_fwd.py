"""An expert-parallel MoE layer that drops no token, so the sizes of its exchange depend on the data.

`hidden_states` is (T, H), with the same T on each of the W ranks of `group` (None for all ranks). The router,
`gate_weight` (E, H) and `gate_bias` (E,) or None, is the same on all; E is `num_experts`. All tensors are
bfloat16. A token x has the probabilities `p = softmax(x @ gate_weight.T + gate_bias)`, and chooses the
`top_k` experts with the largest, which are not renormalized. No choice is close enough for rounding to change
it. No gradient is asked for.

Each rank has one MLP of its own, `down_proj(silu(gate_proj(x)) * up_proj(x))`, made of `nn.Linear` modules
with biases: gate and up map H to I, and down maps back.

E is 8, and rank r owns the E / W experts from r E / W on, which all are that rank's MLP. Each rank returns
(T, H): for each of its tokens, the sum over the chosen experts e of `p[e]` times the output of e's owner.
Tokens cross the link to their owners, and the outputs cross back.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._experts import draw_mlp, draw_routed, mlp, route, visit

RULES = Rules(refuse_ranks=lambda ranks: "the ranks must divide the 8 experts" if 8 % ranks else None)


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
    owners = ids // (num_experts // dist.get_world_size(group))
    return visit(hidden_states, weights, owners, 1, lambda x, _: mlp(x, gate_proj, up_proj, down_proj), group)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, width = draw.pick(tiny=(76, 136, 72), realistic=(8192, 4096, 2048))
    return *draw_routed(draw, tokens, hidden, 8, 2), *draw_mlp(draw, hidden, width), 8, 2, None
