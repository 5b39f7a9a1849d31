"""Run the experts of a transformers model through `grouped_mm`.

import narrowgauge.integrations.transformers

model.set_experts_implementation("narrowgauge")  # FP8; "narrowgauge_mxfp8" and so on for the others
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from narrowgauge.gemm import RECIPES, grouped_mm
from narrowgauge.integrations._routing import combine, dispatch, sort_by_expert

__all__: list[str] = []

# The name that transformers knows each recipe by.
IMPLEMENTATIONS = {
    recipe: "narrowgauge" if recipe == "fp8" else f"narrowgauge_{recipe}" for recipe in RECIPES
}


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, recipe: str
) -> Tensor:
    """(T, H) -> (T, H), for any module that transformers' `use_experts_implementation` decorates."""
    routing = sort_by_expert(top_k_index, experts.num_experts)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        w = weight if experts.is_transposed else weight.mT
        return grouped_mm(rows, w, routing.offs, recipe=recipe, bias=bias)

    rows = dispatch(_autocast(hidden_states), routing)
    if experts.has_gate:
        # The module's own gate knows whether gate and up are interleaved, and any clamps.
        activations = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        activations = experts.act_fn(project(rows, "up_proj"))
    return combine(project(activations, "down_proj"), top_k_weights, routing).to(hidden_states.dtype)


def _autocast(tokens: Tensor) -> Tensor:
    """Narrow each token once, before it is copied k times."""
    device_type = tokens.device.type
    if torch.is_autocast_enabled(device_type):
        return tokens.to(torch.get_autocast_dtype(device_type))
    return tokens


for _recipe, _name in IMPLEMENTATIONS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, functools.partial(_experts_forward, recipe=_recipe))
