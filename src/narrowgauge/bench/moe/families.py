"""Each model family's experts beside SwiGLU's, at the same widths."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge import moe
from narrowgauge.bench import timing
from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.moe.cases import Shape
from narrowgauge.bench.moe.parallel import Inputs

BASELINE = "SwiGLU"
_TOLERANCE = {"fp8": 0.09, "bf16": 0.015}


class Family(NamedTuple):
    activation: moe.Activation
    is_biased: bool = False
    is_transposed: bool = False


FAMILIES = {
    BASELINE: Family(moe.Activation()),
    "GELU-tanh": Family(moe.Activation("gelu_tanh")),
    "clamped SiLU": Family(moe.Activation(limit=10)),
    "gpt-oss": Family(moe.Activation(interleaved=True, limit=7, alpha=1.702, up_offset=1), True, True),
    "ReLU squared, no gate": Family(moe.Activation("relu2", gated=False)),
}


class Row(NamedTuple):
    family: str
    recipe: str
    milliseconds: float
    over_swiglu: float
    errors: dict[str, float]


def measure(shape: Shape, device: torch.device, rounds: int) -> list[Row]:
    inputs, rows = Inputs.draw(shape, device), []
    layers = {name: _Layer.of(inputs, family) for name, family in FAMILIES.items()}
    errors = {}
    for name, layer in layers.items():
        exact = layer.exact()
        for recipe, tolerance in _TOLERANCE.items():
            errors[name, recipe] = check_errors(f"{name} in {recipe}", layer.step(recipe), exact, tolerance)
    for recipe in _TOLERANCE:
        steps = {name: functools.partial(layer.step, recipe) for name, layer in layers.items()}
        times = timing.alternate(steps, rounds)
        rows += [
            Row(name, recipe, ms, ms / times[BASELINE], errors[name, recipe]) for name, ms in times.items()
        ]
    return rows


class _Layer(NamedTuple):
    activation: moe.Activation
    ids: Tensor
    grad: Tensor
    leaves: dict[str, Tensor]  # by `experts`' names

    @classmethod
    def of(cls, inputs: Inputs, family: Family) -> "_Layer":
        gate_up = inputs.gate_up if family.activation.gated else inputs.gate_up.chunk(2, 1)[0].contiguous()
        leaves = {"x": inputs.x, "expert_weights": inputs.weights}
        for name, stack in (("gate_up", gate_up), ("down", inputs.down)):
            leaves[name] = stack.mT.contiguous().mT if family.is_transposed else stack
            if family.is_biased:
                leaves[f"{name}_bias"] = stack.sum(2) / 2
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
        return cls(family.activation, inputs.ids, inputs.grad, leaves)

    def step(self, recipe: str) -> dict[str, Tensor]:
        return self._run(functools.partial(moe.experts, recipe=recipe), self.leaves)

    def exact(self) -> dict[str, Tensor]:
        leaves = {name: leaf.detach().double().requires_grad_() for name, leaf in self.leaves.items()}
        return {name: result.float() for name, result in self._run(loop_over_experts, leaves).items()}

    def _run(self, experts: Callable[..., Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        out = experts(expert_ids=self.ids, activation=self.activation, **leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), self.grad.to(out.dtype))
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def loop_over_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: moe.Activation,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    out = torch.zeros_like(x)
    biases: list[Any] = [[None] * len(down) if bias is None else bias for bias in (gate_up_bias, down_bias)]
    for expert, (first, second, first_bias, second_bias) in enumerate(
        zip(gate_up, down, *biases, strict=True)
    ):
        token, slot = (expert_ids == expert).nonzero(as_tuple=True)
        y = functional.linear(activation(functional.linear(x[token], first, first_bias)), second, second_bias)
        out.index_add_(0, token, y * expert_weights[token, slot, None])
    return out
