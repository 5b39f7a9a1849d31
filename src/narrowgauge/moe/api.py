"""`ng.moe.experts` and its checks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_choice, check_device, check_dtype, check_shape, check_tensor
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.core.tracing import autocast_dtype, refuse_transforms
from narrowgauge.gemm import RECIPES, grouped_mm
from narrowgauge.gemm.recipes import resolve_recipe
from narrowgauge.moe import fused, passes
from narrowgauge.moe.recipes import FUSED_RECIPES
from narrowgauge.moe.routing import route


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Sequence[Tensor],
    down: Tensor,
    *,
    recipe: str = "fp8",
    exact: bool = False,
) -> Tensor:
    """Send each token through its k SwiGLU experts, and add up their weighted outputs.

    Differentiable in `x`, `expert_weights`, `gate_up` and `down`. The result is (T, H), in x's dtype or
    autocast's.

    Args:
        x: (T, H), bfloat16, float16 or float32.
        expert_ids: (T, k), int32 or int64. An id of -1 or E means no expert, and adds exact zeros.
        expert_weights: (T, k).
        gate_up: (E, 2I, H) with the gate first, or a (gate, up) pair of (E, I, H).
        down: (E, H, I). All weights have one dtype, which is x's unless autocast is on.
        recipe: "fp8", "mxfp8", "nvfp4" or "bf16", as in `grouped_mm`.
        exact: As in `grouped_mm`.
    """
    check_choice("recipe", recipe, RECIPES)
    parts: list[Any] = list(gate_up) if isinstance(gate_up, tuple | list) else [gate_up]
    check_tensor("x", x)
    check_shape("x", x, T=None, H=None)
    _check_weights(x, parts, down, is_pair=isinstance(gate_up, tuple | list))
    check_slots(x, expert_ids, expert_weights, down.shape[0])
    refuse_transforms("moe.experts", x, expert_weights, *parts, down)
    if (dtype := autocast_dtype(x.device)) is None:
        check_dtype("the weights, like x outside autocast,", down.dtype, [x.dtype])
    else:
        # Once, rather than in each of the k gathers.
        x = x.to(dtype)

    backend, routing = choose_backend(x.device), route(expert_ids, expert_weights, down.shape[0])
    if resolve_recipe(recipe, exact, x.device, backend) in FUSED_RECIPES:
        return fused.experts(x, routing, parts, down, recipe, backend)
    rows = passes.dispatch(x, routing)
    hidden = [grouped_mm(rows, part.mT, routing.offs, recipe=recipe, exact=exact) for part in parts]
    activations = passes.weighted_swiglu(hidden, routing)
    return passes.combine(grouped_mm(activations, down.mT, routing.offs, recipe=recipe, exact=exact), routing)


def check_slots(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, experts: int) -> None:
    check_tensor("expert_ids", expert_ids, [torch.int32, torch.int64])
    check_shape("expert_ids", expert_ids, T=x.shape[0], k=None)
    check_device("expert_ids", expert_ids, x.device)
    check_tensor("expert_weights", expert_weights)
    check_shape("expert_weights", expert_weights, T=x.shape[0], k=expert_ids.shape[1])
    check_device("expert_weights", expert_weights, x.device)
    if expert_ids.numel() + BLOCK * experts > MAX_ROWS:
        raise ValueError(
            f"T * k + 128 * E must be at most {MAX_ROWS}; "
            f"got (T, k) = {tuple(expert_ids.shape)}, E = {experts}"
        )


def _check_weights(x: Tensor, parts: list[Tensor], down: Tensor, *, is_pair: bool) -> None:
    if is_pair and len(parts) != 2:
        raise ValueError(f"gate_up must be a tensor or a (gate, up) pair; got a sequence of {len(parts)}")
    check_tensor("down", down)
    check_shape("down", down, E=None, H=x.shape[1], I=None)
    check_device("down", down, x.device)
    experts, hidden, width = down.shape
    outputs = {"I": width} if is_pair else {"2I": 2 * width}
    for name, part in zip(("gate", "up") if is_pair else ("gate_up",), parts, strict=True):
        check_tensor(name, part)
        check_dtype(f"{name}, like down,", part.dtype, [down.dtype])
        check_shape(name, part, E=experts, **outputs, H=hidden)
        check_device(name, part, x.device)
    if experts * hidden > MAX_ROWS or experts * 2 * width > MAX_ROWS:
        raise ValueError(f"E * H and E * 2I must be at most {MAX_ROWS}; got (E, H, I) = {tuple(down.shape)}")
