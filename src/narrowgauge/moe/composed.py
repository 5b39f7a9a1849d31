"""The expert layer composed of `grouped_mm` calls, for adapters and for recipes that are not fused."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from narrowgauge.gemm import grouped_mm
from narrowgauge.moe import passes
from narrowgauge.moe.kernels import gate_and_up
from narrowgauge.moe.lora import Adapters, add_adapter
from narrowgauge.moe.parallel.ops import collect, send
from narrowgauge.moe.parallel.plan import Plan
from narrowgauge.moe.routing import Routing

# What carries tokens to the experts, by recipe.
_WIRES = {"bf16": None, "fp8": "fp8", "mxfp8": "mxfp8", "nvfp4": "mxfp8"}


class Experts(NamedTuple):
    """This rank's."""

    gate_up: Sequence[Tensor]  # one part or two
    down: Tensor
    recipe: str
    exact: bool
    lora: Adapters
    lora_scale: float


def on_one_rank(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    rows = _run(passes.dispatch(x, routing), routing.offs, routing.row_weights, experts)
    return passes.combine(rows, routing)


def across_ranks(x: Tensor, expert_weights: Tensor, plan: Plan, experts: Experts) -> Tensor:
    wire = _WIRES[experts.recipe]
    rows, offs, expert_of_row, row_weights = send(x, expert_weights, plan, wire)
    return collect(_run(rows, offs, row_weights, experts), plan, expert_of_row, wire)


def _run(rows: Tensor, offs: Tensor, row_weights: Tensor, experts: Experts) -> Tensor:
    gate_up, down, recipe, exact, lora, scale = experts
    hidden = [grouped_mm(rows, part.mT, offs, recipe=recipe, exact=exact) for part in gate_up]
    if "gate" in lora or "up" in lora:
        halves = zip(("gate", "up"), gate_and_up(hidden), strict=True)
        hidden = [add_adapter(half, rows, offs, lora, name, scale).contiguous() for name, half in halves]
    activations = passes.weighted_swiglu(hidden, row_weights)
    out = grouped_mm(activations, down.mT, offs, recipe=recipe, exact=exact)
    return add_adapter(out, activations, offs, lora, "down", scale)
