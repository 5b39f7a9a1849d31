"""`ng.moe.experts` and its checks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from narrowgauge.comm.members import resolve_group
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_dtype,
    check_number,
    check_shape,
    check_tensor,
)
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.core.tracing import autocast_dtype, refuse_transforms
from narrowgauge.gemm import RECIPES
from narrowgauge.gemm.recipes import resolve_recipe
from narrowgauge.moe import composed, fused
from narrowgauge.moe.lora import Adapters, check_adapters, with_summed_gradients
from narrowgauge.moe.parallel.plan import describe_call, plan_dispatch
from narrowgauge.moe.recipes import FUSED_RECIPES
from narrowgauge.moe.routing import check_capacities, check_slots, drop_excess, route, sort_slots


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Sequence[Tensor],
    down: Tensor,
    *,
    recipe: str = "fp8",
    exact: bool = False,
    group: Any = None,
    capacity: int | None = None,
    expert_capacity: int | None = None,
    return_dropped: bool = False,
    lora: Adapters | None = None,
    lora_scale: float = 1.0,
) -> Any:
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
        group: A ProcessGroup, for expert parallelism. Each rank passes its own tokens, and rank r the r-th
            equal run of the experts; ids count all of them. Gradients are of the sum of all ranks' losses.
        capacity: With a group, the slots that a rank's experts can receive; more is a `CommError`. By default
            the most that the group's `max_tokens` can fill.
        expert_capacity: Each expert takes its first so many slots from each rank, and the rest are dropped.
        return_dropped: Also return how many of this rank's slots were dropped, as a tensor.
        lora: An (A, B) pair for any of "gate", "up" and "down", which adds `lora_scale * B @ A` to it. Each
            is a stack with a matrix for each of this rank's experts, or one matrix that all experts share.
    """
    check_choice("recipe", recipe, RECIPES)
    parts: list[Any] = list(gate_up) if isinstance(gate_up, tuple | list) else [gate_up]
    check_tensor("x", x)
    check_shape("x", x, T=None, H=None)
    _check_weights(x, parts, down, is_pair=isinstance(gate_up, tuple | list))
    num_experts = down.shape[0] * (1 if group is None else resolve_group(group).size())
    check_slots(x, expert_ids, expert_weights, num_experts)
    check_capacities(capacity, expert_capacity)
    lora = {} if lora is None else lora
    check_adapters(lora, down)
    check_number("lora_scale", lora_scale)
    leaves = [x, expert_weights, *parts, down, *(factor for name in sorted(lora) for factor in lora[name])]
    refuse_transforms("moe.experts", *leaves)
    if (dtype := autocast_dtype(x.device)) is None:
        check_dtype("the weights, like x outside autocast,", down.dtype, [x.dtype])
    else:
        # Once, rather than in each of the k gathers.
        x = x.to(dtype)

    backend, dropped = choose_backend(x.device), None
    is_fused = not lora and resolve_recipe(recipe, exact, x.device, backend) in FUSED_RECIPES
    if expert_capacity is not None or return_dropped:
        expert_ids, dropped = drop_excess(expert_ids, num_experts, expert_capacity)

    if group is None:
        if is_fused:
            order = sort_slots(expert_ids, num_experts)
            out = fused.on_one_rank(x, expert_weights, order, parts, down, recipe, backend)
        else:
            local = composed.Experts(parts, down, recipe, exact, lora, lora_scale)
            out = composed.on_one_rank(x, route(expert_ids, expert_weights, num_experts), local)
    else:
        about = describe_call(x, " ".join([recipe, str(is_fused), *sorted(lora)]), *leaves)
        shapes = [size for weight in leaves[2:] for size in weight.shape]
        plan = plan_dispatch(
            expert_ids, num_experts, group, capacity, expert_capacity, about=about, shapes=shapes
        )
        if is_fused:
            out = fused.across_ranks(x, expert_weights.float(), plan, parts, down, recipe)
        else:
            local = composed.Experts(
                parts, down, recipe, exact, with_summed_gradients(lora, group), lora_scale
            )
            out = composed.across_ranks(x, expert_weights, plan, local)
    return (out, dropped) if return_dropped else out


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
