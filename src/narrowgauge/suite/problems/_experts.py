"""What the expert-parallel layers share: the router, an exchange that drops nothing, and their inputs."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import exchange


def route(x: Tensor, gate_weight: Tensor, gate_bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    """Each token's largest probabilities, and their experts."""
    weights, ids = linear(x, gate_weight, gate_bias).softmax(1).topk(top_k)
    return weights, ids


def mlp(x: Tensor, gate_proj: nn.Linear, up_proj: nn.Linear, down_proj: nn.Linear) -> Tensor:
    return down_proj(silu(gate_proj(x)) * up_proj(x))


def visit(
    x: Tensor,
    weights: Tensor,
    targets: Tensor,
    local: int,
    compute: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup | None,
) -> Tensor:
    """Send each token to its k targets, of which each rank has `local`, and add up the weighted results.

    `compute` takes the rows that arrive, sorted by sender and then by target, and their (W, local) counts.
    """
    ranks, top_k = dist.get_world_size(group), targets.shape[1]
    order = targets.flatten().argsort(stable=True)
    sent = targets.flatten().bincount(minlength=ranks * local).view(ranks, local)
    received = exchange(sent, group)
    leaving, arriving = sent.sum(1).tolist(), received.sum(1).tolist()
    rows = exchange(x[order // top_k], group, leaving, arriving)
    rows = exchange(compute(rows, received), group, arriving, leaving)
    return (rows[order.argsort()].unflatten(0, targets.shape) * weights[..., None]).sum(1)


def draw_routed(draw: Draw, tokens: int, hidden: int, experts: int, top_k: int) -> tuple[Tensor, ...]:
    """Tokens, and a router's weight and bias, such that no rounding can change a token's experts."""
    # With orthonormal rows, adding one to a token raises that expert's logit and no other.
    basis = torch.linalg.qr(draw.normal(hidden, experts, dtype=torch.float32, shared=True).cpu()).Q
    weight = basis.T.contiguous().to(draw.device)
    bias = draw.normal(experts, scale=0.5, shared=True)
    x = draw.normal(tokens, hidden, dtype=torch.float32)
    ids = (x @ weight.T + bias).topk(top_k).indices
    x += x.new_zeros(tokens, experts).scatter_(1, ids, 0.5) @ weight
    return x.bfloat16(), weight.bfloat16(), bias


def draw_mlp(draw: Draw, hidden: int, width: int) -> tuple[nn.Linear, ...]:
    def draw_linear(inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, device="meta")
        layer.weight = nn.Parameter(draw.normal(outputs, inputs, scale=inputs**-0.5), requires_grad=False)
        layer.bias = nn.Parameter(draw.normal(outputs, scale=0.5), requires_grad=False)
        return layer

    return draw_linear(hidden, width), draw_linear(hidden, width), draw_linear(width, hidden)
