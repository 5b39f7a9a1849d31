"""Expert layers as the model families lay them out, and their float64 answers from torch's own functions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import narrowgauge as ng
from support.layers import Layer
from support.problems import gaussian

Activation, LIMIT = ng.moe.Activation, 1.5


def halves(x):
    return x.tensor_split(2, dim=1)


def clamp(x, *, below):
    """At the limit itself the gradient passes, as in torch 2.11's clamp. That of 2.16 stops it."""
    return x.where(x.abs() <= LIMIT if below else x <= LIMIT, x.detach().sign() * LIMIT)


def clamped_silu(x):
    gate, up = halves(x)
    return F.silu(clamp(gate, below=False)) * clamp(up, below=True)


def gpt_oss(x):
    gate, up = clamp(x[:, ::2], below=False), clamp(x[:, 1::2], below=True)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def thirds(x):
    """No kernel knows it, and it makes NaN of zeros."""
    a, b, c = x.tensor_split(3, dim=1)
    return a * torch.tanh(b) + c / c.square().mean(1, keepdim=True).sqrt()


def rms_norm(x):
    """Without an epsilon, so that zeros make NaN."""
    return x / x.double().square().mean(1, keepdim=True).sqrt().to(x.dtype)


class Family(NamedTuple):
    activation: Activation | Callable
    truth: Callable
    fold: int = 2  # gate_up's outputs, over I
    is_biased: bool = False
    is_transposed: bool = False
    has_norm: bool = False

    def loop(self, x, ids, weights, gate_up, down, *, activation, post_expert_norm=None, **biases):
        out = x * 0
        for expert in range(len(down)):
            token, slot = (ids == expert).nonzero(as_tuple=True)
            first, second = [bias[expert] for bias in biases.values()] or [None, None]
            y = F.linear(self.truth(F.linear(x[token], gate_up[expert], first)), down[expert], second)
            y = y if post_expert_norm is None else post_expert_norm(y, torch.full_like(token, expert))
            out = out.index_add(0, token, y * weights[token, slot, None])
        return out


FUSED = {
    "biased": Family(Activation(), lambda x: F.silu(halves(x)[0]) * halves(x)[1], is_biased=True),
    "transposed": Family(
        Activation("gelu"), lambda x: F.gelu(halves(x)[0]) * halves(x)[1], is_transposed=True
    ),
    "gemma": Family(
        Activation("gelu_tanh"), lambda x: F.gelu(halves(x)[0], approximate="tanh") * halves(x)[1]
    ),
    "deepseek": Family(Activation(limit=LIMIT), clamped_silu),
    "gpt-oss": Family(
        Activation(interleaved=True, limit=LIMIT, alpha=1.702, up_offset=1), gpt_oss, 2, True, True
    ),
    "nemotron": Family(Activation("relu2", gated=False), lambda x: F.relu(x).square(), 1, is_biased=True),
}
FAMILIES = FUSED | {
    "python": Family(thirds, thirds, 3, is_biased=True),
    "normed": FUSED["gpt-oss"]._replace(has_norm=True),
}


class Experts(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    grad: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_bias: torch.Tensor
    down_bias: torch.Tensor
    gain: torch.Tensor  # the norm's

    @classmethod
    def draw(cls, name, tokens, hidden, width, experts, slots, device):
        """Every fifth token has a slot without an expert."""
        family, layer = FAMILIES[name], Layer.draw(tokens, hidden, width, experts, slots, device)
        layer.ids[::5, 0] = -1
        shapes = [
            (experts, family.fold * width, hidden),
            (experts, family.fold * width),
            *[(experts, hidden)] * 2,
        ]
        gate_up, *vectors = (gaussian(*shape, device=device, seed=9 + i) for i, shape in enumerate(shapes))
        stacks = [gate_up / max(hidden, 1) ** 0.5, layer.down]
        stacks = [w.mT.contiguous().mT if family.is_transposed else w for w in stacks]
        return cls(layer.x, layer.ids, layer.weights, layer.grad, *stacks, *(v / 2 for v in vectors))

    def split(self, tokens):
        """For each rank: so many of the tokens, and an equal run of the experts."""
        pieces = (*(t.split(tokens) for t in self[:4]), *(t.chunk(len(tokens)) for t in self[4:]))
        return [Experts(*(t.clone() for t in own)) for own in zip(*pieces, strict=True)]

    def run(self, name, experts=ng.moe.experts, *, trains_weights=True, others=(), **options):
        """The output, then the gradients of x, the routing weights, and all that the family has."""
        family, (x, weights, gate_up, down, up_bias, down_bias, gain) = FAMILIES[name], self._leaves()
        extras = {"gate_up_bias": up_bias, "down_bias": down_bias} if family.is_biased else {}
        if family.has_norm:
            options["post_expert_norm"] = lambda rows, ids: rms_norm(rows) * gain[ids]
        out = experts(x, self.ids, weights, gate_up, down, activation=family.activation, **extras, **options)
        leaves = [x, weights, *[gate_up, down] * trains_weights, *extras.values(), *[gain] * family.has_norm]
        leaves += others
        return out.detach(), *torch.autograd.grad(out, leaves, self.grad.to(out.dtype))

    def exact(self, name):
        return self.double().run(name, FAMILIES[name].loop)

    def double(self):
        return Experts(*(t.double() if t.is_floating_point() else t for t in self))

    def _leaves(self):
        return [t.detach().requires_grad_() for t in (self.x, self.weights, *self[4:])]
