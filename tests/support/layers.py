"""Expert layers to test on, and their float64 answers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import narrowgauge as ng
from support.problems import gaussian

# Against float64 on Gaussian data. A result has passed through two or three narrow products.
TOLERANCE = {"bf16": 0.01, "fp8": 0.09, "mxfp8": 0.09, "nvfp4": 0.35}


def loop_over_experts(x, ids, weights, gate_up, down):
    out = x * 0 + 0 * (weights.sum() + gate_up.sum() + down.sum())
    for expert in range(len(down)):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[token] @ gate_up[expert].T).tensor_split(2, dim=1)
        out = out.index_add(0, token, F.silu(gate) * up @ down[expert].T * weights[token, slot, None])
    return out


class Layer(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    grad: torch.Tensor

    @classmethod
    def draw(cls, tokens, hidden, width, experts, slots, device, *, dtype=torch.bfloat16):
        """Some tokens name one expert twice."""
        shapes = [(tokens, hidden), (experts, 2 * width, hidden), (experts, hidden, width), (tokens, hidden)]
        x, gate_up, down, grad = (
            gaussian(*s, device=device, dtype=dtype, seed=i) for i, s in enumerate(shapes)
        )
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(max(experts, 1), (tokens, slots), generator=generator).to(device)
        weights = torch.rand(tokens, slots, generator=generator).to(device)
        return cls(x, ids, weights, gate_up / max(hidden, 1) ** 0.5, down / max(width, 1) ** 0.5, grad)

    def run(self, experts=ng.moe.experts, *, pair=False, **options):
        """The output, then the gradients of x, the routing weights, gate_up and down."""
        leaves = [t.detach().requires_grad_() for t in (self.x, self.weights, self.gate_up, self.down)]
        x, weights, gate_up, down = leaves
        gate_up = tuple(part.contiguous() for part in gate_up.tensor_split(2, dim=1)) if pair else gate_up
        out = experts(x, self.ids, weights, gate_up, down, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, self.grad.to(out.dtype))

    def split(self, tokens):
        """A layer for each rank, with so many of the tokens and an equal run of the experts."""
        pieces = (t.split(tokens) if t.dim() == 2 else t.chunk(len(tokens)) for t in self)
        return [Layer(*(t.clone() for t in own)) for own in zip(*pieces, strict=True)]

    def exact(self):
        return Layer(*(t.double() if t.is_floating_point() else t for t in self)).run(loop_over_experts)
