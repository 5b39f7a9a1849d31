"""`ng.moe.experts`, `ng.moe.sorted_experts` and their checks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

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
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS, check_offs
from narrowgauge.core.quantized import Quantized
from narrowgauge.gemm.choice import for_layer, resolve_recipe
from narrowgauge.gemm.weights import (
    Weight,
    as_weight,
    check_weight,
    is_own_cast,
    keeps_casts,
    storage_of,
    to_tensors,
)
from narrowgauge.moe import decoding, unfused
from narrowgauge.moe.activations import SWIGLU, Activation, as_activation
from narrowgauge.moe.decoding import Weights
from narrowgauge.moe.lora import NO_FACTORS, Adapters, check_adapters, join, with_summed_gradients
from narrowgauge.moe.mlp import Inputs, Options, expert_mlp
from narrowgauge.moe.parallel.chunks import drop_excess_of_chunks
from narrowgauge.moe.parallel.plan import (
    DispatchPlan,
    count_chunks,
    describe_call,
    plan_dispatch,
    plan_locally,
    plan_sorted,
)
from narrowgauge.moe.routing import check_capacities, check_slots
from narrowgauge.quant.frozen import Frozen
from narrowgauge.quant.recipe import NAMES, RECIPES
from narrowgauge.runtime.compat.eager import drops_saved_tensors
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import autocast_dtype, refuse_transforms


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Quantized | Sequence[Tensor | Quantized],
    down: Tensor | Quantized,
    *,
    recipe: str = "fp8",
    exact: bool = False,
    group: ProcessGroup | None = None,
    capacity: int | None = None,
    expert_capacity: int | None = None,
    return_dropped: bool = False,
    lora: Adapters | None = None,
    lora_scale: float = 1.0,
    activation: Activation | str | Callable[[Tensor], Tensor] | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    post_expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Any:
    """Send each token through its k experts, and add up their weighted outputs.

    Differentiable in `x`, `expert_weights`, the weights, biases and adapters. The result is (T, H), in x's
    dtype or autocast's.

    Args:
        x: (T, H), bfloat16, float16 or float32.
        expert_ids: (T, k), int32 or int64. An id of -1 or E means no expert, and adds exact zeros.
        expert_weights: (T, k).
        gate_up: (E, 2I, H) with the gate first, or a (gate, up) pair of (E, I, H). Without a gate,
            (E, I, H). For weights that are stored the other way round, pass their `.mT`.
        down: (E, H, I). All weights have one dtype, which is x's unless autocast is on. Any may be a
            `Quantized` instead, which is frozen, and of which only its own bytes are held.
        recipe: As in `grouped_mm`.
        exact: As in `grouped_mm`.
        group: A ProcessGroup, for expert parallelism. Each rank passes its own tokens, and rank r the r-th
            equal run of the experts; ids count all of them. Gradients are of the sum of all ranks' losses.
        capacity: With a group, the slots that a rank's experts can receive; more is a `CommError`. By default
            the most that the group's `max_tokens` can fill.
        expert_capacity: Each expert takes its first so many slots from each rank, and the rest are dropped.
        return_dropped: Also return how many of this rank's slots were dropped, as a tensor.
        lora: An (A, B) pair for any of "gate_up", "gate", "up" and "down", which adds `lora_scale * B @ A`
            to it. Each is a stack with a matrix for each of this rank's experts, or one that they share.
        activation: An `Activation` or its function's name; SwiGLU by default. Or any function of each row,
            from (rows, N) to (rows, I), with a gate_up of (E, N, H).
        gate_up_bias: (E, 2I), laid out like gate_up's outputs.
        down_bias: (E, H).
        post_expert_norm: Takes the experts' outputs, before their weights, and each row's local expert.
    """
    check_tensor("x", x)
    check_capacities(capacity, expert_capacity)
    own = Weights(*_as_parts(gate_up), as_weight("down", down), gate_up_bias, down_bias)
    mlp = _Mlp(own, as_activation(activation), post_expert_norm, lora, lora_scale, recipe, exact)
    ranks = None if group is None else resolve_group(group).size()
    options = _prepare(x, expert_ids, expert_weights, mlp, ranks, is_sorted=False)
    # Once, rather than in each of the k gathers.
    x = x if x.dtype == options.via else x.to(options.via)
    is_plain = mlp.is_fused and not lora and expert_capacity is None and not return_dropped
    if is_plain and decoding.takes(x, expert_ids, expert_weights, own, options):
        return decoding.run(x, expert_ids, expert_weights, own, options)

    num_experts, dropped = own.down.shape[0] * (ranks or 1), None
    chunks = 1 if group is None else count_chunks(group.group_name, _obstacle_to_chunks(mlp, options))
    if expert_capacity is not None or return_dropped:
        expert_ids, dropped = drop_excess_of_chunks(expert_ids, num_experts, expert_capacity, chunks)
    if group is None:
        plan = plan_locally(expert_ids, num_experts, options.backend)
    else:
        lora = lora or {}
        given = [to_tensors(each)[0] for each in own] + [f for name in sorted(lora) for f in lora[name]]
        weights = [each for each in given if each is not None]
        refuse_transforms("moe.experts", x, expert_weights, *weights)
        chosen = [] if options.recipe == recipe else [options.recipe]
        how = " ".join([recipe, *chosen, str(mlp.is_fused), *sorted(lora)])
        about = describe_call(x, how, x, expert_weights, *weights)
        shapes = [size for weight in weights for size in weight.shape]
        plan = plan_dispatch(
            expert_ids,
            num_experts,
            group,
            capacity,
            expert_capacity,
            about=about,
            shapes=shapes,
            chunks=chunks,
        )
        expert_weights, mlp = expert_weights.float(), mlp._replace(lora=with_summed_gradients(lora, group))
        options = options._replace(group=plan.where.group, capacity=plan.capacity, chunks=chunks)
    out = _run(x, expert_weights, plan, mlp, options)
    return (out, dropped) if return_dropped else out


def sorted_experts(
    rows: Tensor,
    offs: Tensor,
    gate_up: Tensor | Quantized | Sequence[Tensor | Quantized],
    down: Tensor | Quantized,
    *,
    row_weights: Tensor | None = None,
    recipe: str = "fp8",
    exact: bool = False,
    lora: Adapters | None = None,
    lora_scale: float = 1.0,
    activation: Activation | str | Callable[[Tensor], Tensor] | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    post_expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`experts`, for rows that another dispatcher has grouped by expert. The result has a row for each.

    Rows past the last offset are never read, and are zero in the result and in the gradients.

    Args:
        rows: (R, H), bfloat16, float16 or float32.
        offs: (E,) int32 group ends on the rows' device, which the host never reads. Groups may have any
            size, and may be padded with rows of zeros.
        row_weights: (R,), by which each row's output is multiplied.
    """
    check_tensor("rows", rows)
    check_shape("rows", rows, R=None, H=None)
    own = Weights(*_as_parts(gate_up), as_weight("down", down), gate_up_bias, down_bias)
    check_weight("down", own.down)
    check_shape("down", own.down, E=None, H=rows.shape[1], I=None)
    check_offs(offs, rows, own.down.shape[0])
    if row_weights is None:
        row_weights = rows.new_ones(()).expand(rows.shape[0])
    check_tensor("row_weights", row_weights)
    check_shape("row_weights", row_weights, R=rows.shape[0])
    check_device("row_weights", row_weights, rows.device)

    mlp = _Mlp(own, as_activation(activation), post_expert_norm, lora, lora_scale, recipe, exact)
    plan, weights = plan_sorted(offs, rows.shape[0], choose_backend(rows.device)), row_weights[:, None]
    options = _prepare(rows, plan.tensors[1], weights, mlp, None, is_sorted=True)
    return _run(rows if rows.dtype == options.via else rows.to(options.via), weights, plan, mlp, options)


class _Mlp(NamedTuple):
    """The experts, as the user described them."""

    weights: Weights
    activation: Activation | Callable[[Tensor], Tensor]
    norm: Callable[[Tensor, Tensor], Tensor] | None
    lora: Adapters | None
    lora_scale: float
    recipe: str
    exact: bool

    @property
    def is_fused(self) -> bool:
        return isinstance(self.activation, Activation) and self.norm is None

    @property
    def outputs(self) -> int:
        """gate_up's."""
        return self.weights.gate.shape[1] * (1 if self.weights.up is None else 2)


class _Call(NamedTuple):
    """All that the checks and options depend on, but for the tensors."""

    recipe: str
    exact: bool
    activation: Activation | None  # None for a function of the user's own
    ranks: int | None  # None without a group
    is_sorted: bool
    autocast: torch.dtype | None
    training: bool
    keeps_gate_up_cast: bool
    keeps_down_cast: bool
    is_recomputed: bool
    backend: str


def _prepare(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, mlp: _Mlp, ranks: int | None, *, is_sorted: bool
) -> Options:
    own, training = mlp.weights, torch.is_grad_enabled()
    keeps = (training and keeps_casts(own.gate), training and keeps_casts(own.down))
    call = _Call(
        mlp.recipe,
        mlp.exact,
        mlp.activation if isinstance(mlp.activation, Activation) else None,
        ranks,
        is_sorted,
        autocast_dtype(x.device),
        training,
        *keeps,
        any(keeps) and drops_saved_tensors(),
        choose_backend(x.device),
    )
    options = _check(x, expert_ids, expert_weights, own, call)
    check_number("lora_scale", mlp.lora_scale)
    if mlp.lora is not None:
        check_adapters(mlp.lora, own.down, outputs=mlp.outputs)
    if mlp.norm is not None and not callable(mlp.norm):
        raise TypeError(f"post_expert_norm must be callable; got {type(mlp.norm).__name__}")
    return options


def _run(x: Tensor, expert_weights: Tensor, plan: DispatchPlan, mlp: _Mlp, options: Options) -> Tensor:
    own, factors = mlp.weights, NO_FACTORS
    biases = own.gate_up_bias, own.down_bias
    if mlp.lora:
        factors = join(mlp.lora, own.down.shape[0], mlp.outputs, options.activation.interleaved)
        training = torch.is_grad_enabled()
        trains = [training and a is not None and a.requires_grad for a in (factors.gate_up_a, factors.down_a)]
        options = options._replace(
            lora_scale=float(mlp.lora_scale),
            adapts_gate_up=factors.gate_up_a is not None,
            trains_gate_up_a=trains[0],
            trains_down_a=trains[1],
        )
    if mlp.is_fused:
        gate, up, down = to_tensors(own.gate), to_tensors(own.up), to_tensors(own.down)
        tensors = (x, expert_weights, gate[0], up[0], down[0], *biases, *factors)
        return expert_mlp(Inputs(*tensors, *gate[1:], *up[1:], *down[1:], plan.tensors), options)
    parts = [own.gate] if own.up is None else [own.gate, own.up]
    each = unfused.Experts(parts, own.down, *biases, mlp.activation, mlp.norm, factors, mlp.lora_scale)
    # Each rank's GEMMs would choose for themselves.
    recipe = options.recipe if mlp.recipe == "auto" and options.group is not None else mlp.recipe
    return unfused.run(x, expert_weights, plan, each, recipe, mlp.exact)


def _obstacle_to_chunks(mlp: _Mlp, options: Options) -> str | None:
    if not mlp.is_fused:
        return "an activation or a norm in Python"
    # A microscaled cast's layout follows the groups, so chunks could not be joined for wgrad.
    recipe = RECIPES[options.recipe]
    return (
        None
        if recipe.is_bf16 or recipe.x.is_blockwise
        else f"the recipe {mlp.recipe!r}" + " with exact" * mlp.exact
    )


def _as_parts(gate_up: Any) -> tuple[Weight, Weight | None]:
    if not isinstance(gate_up, tuple | list):
        return as_weight("gate_up", gate_up), None
    if len(gate_up) != 2:
        raise ValueError(f"gate_up must be a tensor or a (gate, up) pair; got a sequence of {len(gate_up)}")
    check_weight("up", up := as_weight("up", gate_up[1]))
    return as_weight("gate", gate_up[0]), up


@planned
def _check(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, own: Weights, call: _Call) -> Options:
    gate, up, down = own[:3]
    check_choice("recipe", call.recipe, NAMES)
    check_shape("x", x, T=None, H=None)
    _check_weights(x, own, call.activation)
    check_slots(x, expert_ids, expert_weights, down.shape[0] * (call.ranks or 1))
    for weight in (down, gate):
        if call.autocast is None and not isinstance(weight, Frozen):
            check_dtype("the weights, like x outside autocast,", weight.dtype, [x.dtype])

    stored, activation = (storage_of(gate), storage_of(down)), call.activation or SWIGLU
    rows = expert_ids.numel() if call.ranks is None else None
    name = resolve_recipe(call.recipe, call.exact, [gate, down], rows, call.backend)
    name = for_layer(name, x.device, call.backend)
    is_joined = activation.gated and not activation.interleaved
    has_seam = is_joined and RECIPES[name].w.is_blockwise and bool(down.shape[2] % BLOCK != 0)
    # A frozen block that spans both is one already.
    has_seam = has_seam and (not isinstance(gate, Frozen) or gate.splits_anywhere)
    trains_gate_up = call.training and (gate.requires_grad or (up is not None and up.requires_grad))
    is_tracked = any(each is not None and each.requires_grad for each in (x, expert_weights, *own))
    return Options(
        name,
        via=call.autocast or x.dtype,
        activation=activation,
        is_pair=up is not None,
        gate_up_storage=stored[0],
        down_storage=stored[1],
        lora_scale=1.0,
        parts=2 if up is not None or has_seam else 1,
        keeps_gate_up_cast=call.keeps_gate_up_cast
        and x.requires_grad
        and not is_own_cast(gate, RECIPES[name]),
        keeps_down_cast=call.keeps_down_cast and is_tracked and not is_own_cast(down, RECIPES[name]),
        is_recomputed=call.is_recomputed,
        # Sorted rows are k times the tokens, so their cast is the cheaper to keep.
        keeps_rows=trains_gate_up
        and (not RECIPES[name].is_bf16 if call.is_sorted else call.ranks is not None),
        is_sorted=call.is_sorted,
        adapts_gate_up=False,
        trains_gate_up_a=False,
        trains_down_a=False,
        group=None,
        capacity=0,
        chunks=1,
        backend=call.backend,
    )


def _check_weights(x: Tensor, own: Weights, activation: Activation | None) -> None:
    gate, up, down, gate_up_bias, down_bias = own
    check_weight("down", down)
    check_shape("down", down, E=None, H=x.shape[1], I=None)
    check_device("down", down, x.device)
    experts, hidden, width = down.shape
    if up is not None and activation is not None and (activation.interleaved or not activation.gated):
        raise ValueError(f"gate_up must be one tensor for {activation}; got a (gate, up) pair")
    outputs: dict[str, int | None] = (
        {"2I": 2 * width} if up is not None or activation is None or activation.gated else {"I": width}
    )
    each = {"I": width} if up is not None else {"N": None} if activation is None else outputs
    for name, part in [("gate_up", gate)] if up is None else [("gate", gate), ("up", up)]:
        check_weight(name, part)
        if not isinstance(part, Frozen) and not isinstance(down, Frozen):
            check_dtype(f"{name}, like down,", part.dtype, [down.dtype])
        check_shape(name, part, E=experts, **each, H=hidden)
        check_device(name, part, x.device)
    if up is not None and _kind(gate) != _kind(up):
        raise ValueError(f"gate and up must be stored alike; got {_kind(gate)} and {_kind(up)}")
    outputs = {"N": gate.shape[1]} if "N" in each else outputs
    for name, bias, sizes in (
        ("gate_up_bias", gate_up_bias, outputs),
        ("down_bias", down_bias, {"H": hidden}),
    ):
        if bias is not None:
            check_tensor(name, bias)
            check_shape(name, bias, E=experts, **sizes)
            check_device(name, bias, x.device)
    if experts * hidden > MAX_ROWS or experts * 2 * width > MAX_ROWS:
        raise ValueError(f"E * H and E * 2I must be at most {MAX_ROWS}; got (E, H, I) = {tuple(down.shape)}")


def _kind(weight: Weight) -> str:
    if isinstance(weight, Frozen):
        return f"{weight.format} along dim {-2 if weight.transposed else -1}"
    return str(weight.dtype)
