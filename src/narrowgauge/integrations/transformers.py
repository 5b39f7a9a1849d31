"""Run the experts of a transformers model through narrowgauge.

import narrowgauge.integrations.transformers

model.set_experts_implementation("narrowgauge")  # FP8; "narrowgauge_mxfp8" and so on for the others
"""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from narrowgauge import moe
from narrowgauge.core.tracing import autocast_dtype
from narrowgauge.gemm import RECIPES, grouped_mm
from narrowgauge.moe.api import check_slots
from narrowgauge.moe.passes import combine, dispatch
from narrowgauge.moe.routing import Routing, route

__all__: list[str] = []

# The name that transformers knows each recipe by.
IMPLEMENTATIONS = {
    recipe: "narrowgauge" if recipe == "fp8" else f"narrowgauge_{recipe}" for recipe in RECIPES
}


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, recipe: str
) -> Tensor:
    """(T, H) -> (T, H), for any module that transformers' `use_experts_implementation` decorates."""
    tokens = hidden_states.to(autocast_dtype(hidden_states.device) or hidden_states.dtype)
    if _is_plain_swiglu(experts):
        gate_up, down = _weight(experts, "gate_up_proj"), _weight(experts, "down_proj")
        out = moe.experts(tokens, top_k_index, top_k_weights, gate_up, down, recipe=recipe)
    else:
        check_slots(tokens, top_k_index, top_k_weights, experts.num_experts)
        out = _compose(experts, tokens, route(top_k_index, top_k_weights, experts.num_experts), recipe)
    return out.to(hidden_states.dtype)


def _is_plain_swiglu(experts: Any) -> bool:
    return (
        experts.has_gate
        and not experts.has_bias
        and type(experts)._apply_gate is _default_apply_gate
        and "_apply_gate" not in experts.__dict__
        and (type(experts.act_fn) in (SiLUActivation, nn.SiLU) or experts.act_fn is nn.functional.silu)
    )


def _weight(experts: Any, name: str) -> Tensor:
    """(experts, outputs, inputs)."""
    weight = getattr(experts, name)
    return weight.mT if experts.is_transposed else weight


def _compose(experts: Any, tokens: Tensor, routing: Routing, recipe: str) -> Tensor:
    def project(rows: Tensor, name: str) -> Tensor:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return grouped_mm(rows, _weight(experts, name).mT, routing.offs, recipe=recipe, bias=bias)

    def weigh(rows: Tensor) -> Tensor:
        return rows * routing.row_weights[:, None].to(rows.dtype)

    rows = dispatch(tokens, routing)
    if experts.has_gate:
        # The module's own gate knows whether gate and up are interleaved, and any clamps.
        activations = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        activations = experts.act_fn(project(rows, "up_proj"))
    if experts.has_bias:
        return combine(weigh(project(activations, "down_proj")), routing)
    # Weighted first, the wider output need not be kept for backward.
    return combine(project(weigh(activations), "down_proj"), routing)


for _recipe, _name in IMPLEMENTATIONS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, functools.partial(_experts_forward, recipe=_recipe))
