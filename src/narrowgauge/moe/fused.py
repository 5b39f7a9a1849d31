"""The whole expert layer as one differentiable operation: as custom ops, and directly for plain eager calls.

Of the activations it keeps only what goes into SwiGLU, and x or, across ranks, the rows that arrived.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm.ops import define
from narrowgauge.core.groups import empty_blocks
from narrowgauge.core.tracing import differentiate_first_result, is_observed
from narrowgauge.moe import pipeline, weight_casts
from narrowgauge.moe.kernels import Order
from narrowgauge.moe.parallel.plan import Plan
from narrowgauge.moe.recipes import FUSED_RECIPES


def on_one_rank(
    x: Tensor,
    weights: Tensor,
    order: Order,
    gate_up: Sequence[Tensor],
    down: Tensor,
    recipe: str,
    backend: str,
) -> Tensor:
    indices = [order.offs, order.row_of_slot, order.token_of_row]
    return _run(x, weights, gate_up, down, indices, weights.numel(), None, recipe, backend)


def across_ranks(
    x: Tensor, expert_weights: Tensor, plan: Plan, gate_up: Sequence[Tensor], down: Tensor, recipe: str
) -> Tensor:
    group, _, backend = plan.where
    return _run(x, expert_weights, gate_up, down, plan.tensors, plan.capacity, group, recipe, backend)


def _run(
    x: Tensor,
    weights: Tensor,
    gate_up: Sequence[Tensor],
    down: Tensor,
    indices: list[Tensor],
    rows: int,
    group: str | None,
    recipe: str,
    backend: str,
) -> Tensor:
    leaves = (x, weights, gate_up[0], gate_up[1] if len(gate_up) == 2 else None, down)
    training = torch.is_grad_enabled() and any(leaf is not None and leaf.requires_grad for leaf in leaves)
    is_cast = down.dtype != FUSED_RECIPES[recipe].NATIVE_DTYPE
    keep = training and is_cast and weight_casts.current_mode() == "keep"
    arguments = (*leaves, indices, rows, group, recipe, backend, keep)
    return _forward_op(*arguments)[0] if is_observed(*leaves, *indices) else _Direct.apply(*arguments)


def _part_count(pair: bool, width: int, recipe: str) -> int:
    return 2 if pair or width % FUSED_RECIPES[recipe].JOINED_MULTIPLE else 1


def _as_parts(weights: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    return weights if len(weights) == count else weights[0].tensor_split(count, dim=1)


def _cast(
    weights: Sequence[Tensor], count: int, how: tuple[str, torch.dtype, str], *, forward: bool, backward: bool
) -> weight_casts.Casts:
    recipe, dtype, backend = how

    def cast(forward: bool, backward: bool) -> weight_casts.Casts:
        return FUSED_RECIPES[recipe].cast_weights(
            _as_parts(weights, count), dtype, backend, forward=forward, backward=backward
        )

    if weights[0].dtype == FUSED_RECIPES[recipe].NATIVE_DTYPE:
        return cast(forward, backward)
    return weight_casts.reuse(weights, (recipe, count, dtype), cast, forward, backward)


def _forward(
    x: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    indices: list[Tensor],
    rows: int,
    group: str | None,
    recipe: str,
    backend: str,
    keep: bool,
) -> list[Tensor]:
    """What `pipeline.forward` returns, and any casts to keep."""
    width, how = down.shape[2], (recipe, x.dtype, backend)
    gate_up, count = [gate] if up is None else [gate, up], _part_count(up is not None, width, recipe)
    gate_up_cast, gate_up_kept = _cast(gate_up, count, how, forward=True, backward=keep)
    down_cast, down_kept = _cast([down], 1, how, forward=True, backward=keep)
    run = pipeline.replayed_forward if group is None else pipeline.forward
    results = run(x, weights, indices, gate_up_cast, down_cast, rows, width, count, group, recipe, backend)
    return [*results, *(gate_up_kept + down_kept if keep else ())]


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    x, weights, gate, up, down, indices, rows, group, recipe, _, keep = arguments
    hidden = pipeline.empty_hidden(x, rows, down.shape[2], _part_count(up is not None, down.shape[2], recipe))
    row_weights = weights.new_empty(rows, dtype=torch.float32)
    arrived = [] if group is None else FUSED_RECIPES[recipe].empty_inputs(x, rows)
    projections = (_as_parts([gate] if up is None else [gate, up], len(hidden)), [down]) if keep else ()
    kept = [tensor for parts in projections for tensor in FUSED_RECIPES[recipe].empty_kept(parts)]
    return [x.new_empty(x.shape), empty_blocks(indices[0], rows).table, *hidden, row_weights, *arrived, *kept]


def _backward(
    grad: Tensor,
    indices: list[Tensor],
    saved: list[Tensor],
    group: str | None,
    recipe: str,
    backend: str,
    kept: bool,
    width: int,
    pair: bool,
    wants_x: bool,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradient of the routing weights, then those that are wanted: x's, gate's and up's, and down's.

    `saved` is the table of row blocks, SwiGLU's input, the rows' weights, x or the rows that arrived, and
    then the kept casts or else the weights themselves.
    """
    fused, count = FUSED_RECIPES[recipe], _part_count(pair, width, recipe)
    table, hidden, (row_weights, *others) = saved[0], saved[1 : 1 + count], saved[1 + count :]
    input_count = 1 if group is None else fused.TENSORS_PER_CAST
    inputs, weights, how = others[:input_count], others[input_count:], (recipe, grad.dtype, backend)
    if kept:
        gate_up, down = weights[: -fused.TENSORS_PER_CAST], weights[-fused.TENSORS_PER_CAST :]
    else:
        gate_up = _cast(weights[:-1], count, how, forward=False, backward=True)[1] if wants_x else []
        down = _cast(weights[-1:], 1, how, forward=False, backward=True)[1]
    run = pipeline.replayed_backward if group is None else pipeline.backward
    grad_weights, *gradients = run(
        *(grad, row_weights, indices, table, inputs, hidden, gate_up, down),
        *(width, group, recipe, backend, wants_x, gate_up_dtype, down_dtype),
    )
    if count == 2 and not pair and gate_up_dtype is not None:
        halves = slice(wants_x, wants_x + 2)
        gradients[halves] = [torch.cat(gradients[halves], dim=1)]
    return [grad_weights, *gradients]


def _backward_shapes(grad: Tensor, indices: list[Tensor], saved: list[Tensor], *options: Any) -> list[Tensor]:
    width, pair, *wanted = options[4:]
    gradients = pipeline.empty_gradients(grad, indices[0].shape[0], width, 2 if pair else 1, *wanted)
    return [grad.new_empty(indices[1].shape, dtype=torch.float32), *gradients.given()]


def _save(ctx: Any, arguments: tuple[Any, ...], results: list[Tensor]) -> None:
    x, _, gate, up, down, indices, _, group, recipe, backend, keep = arguments
    gate_up, saved = [gate] if up is None else [gate, up], list(results[1:])
    if group is None:
        # No rows arrived, so x takes their place.
        saved.insert(2 + _part_count(up is not None, down.shape[2], recipe), x)
    ctx.save_for_backward(*indices, *saved, *(() if keep else (*gate_up, down)))
    ctx.index_count, ctx.is_pair = len(indices), up is not None
    ctx.options = (group, recipe, backend, keep, down.shape[2], ctx.is_pair)
    gate_up_dtype = gate.dtype if any(weight.requires_grad for weight in gate_up) else None
    ctx.wanted = (x.requires_grad, gate_up_dtype, down.dtype if down.requires_grad else None)


def _gradients_of_leaves(ctx: Any, grad: Tensor | None) -> list[Tensor | None]:
    if grad is None:
        return [None] * 5
    if torch.is_grad_enabled():
        raise RuntimeError("moe.experts has no second derivative, so its backward needs create_graph=False")
    backward, saved = _backward_op if is_observed(grad) else _backward, list(ctx.saved_tensors)
    grad_weights, *others = backward(
        grad.to_dense(), saved[: ctx.index_count], saved[ctx.index_count :], *ctx.options, *ctx.wanted
    )
    wants_x, wants_gate_up, wants_down = map(bool, ctx.wanted)
    wanted, gradients = (wants_x, wants_gate_up, wants_gate_up and ctx.is_pair, wants_down), iter(others)
    dx, *dweights = [next(gradients) if is_wanted else None for is_wanted in wanted]
    return [dx, grad_weights, *dweights]


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
    return *_gradients_of_leaves(ctx, grad), [None] * ctx.index_count, *[None] * 5


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients_of_leaves(ctx, grad), *[None] * 6


_forward_op = define("experts", _forward)
_forward_op.register_fake(_forward_shapes)
differentiate_first_result(_forward_op, _save, _differentiate)
_backward_op = define("experts_backward", _backward)
_backward_op.register_fake(_backward_shapes)
