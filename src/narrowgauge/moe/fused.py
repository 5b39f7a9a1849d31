"""The whole expert layer as one differentiable operation: as custom ops, and directly for plain eager calls.

Of the activations it keeps only x and what goes into SwiGLU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks, empty_blocks, plan_blocks
from narrowgauge.core.tracing import differentiate_first_result, is_observed
from narrowgauge.moe import weight_casts
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.recipes import FUSED_RECIPES
from narrowgauge.moe.recipes.step import Gradients, Step
from narrowgauge.moe.routing import Routing


def experts(
    x: Tensor, routing: Routing, gate_up: Sequence[Tensor], down: Tensor, recipe: str, backend: str
) -> Tensor:
    leaves = (x, routing.row_weights, gate_up[0], gate_up[1] if len(gate_up) == 2 else None, down)
    training = torch.is_grad_enabled() and any(leaf is not None and leaf.requires_grad for leaf in leaves)
    is_cast = down.dtype != FUSED_RECIPES[recipe].NATIVE_DTYPE
    keep = training and is_cast and weight_casts.current_mode() == "keep"
    arguments = (*leaves, *routing[1:], recipe, backend, keep)
    return _forward_op(*arguments)[0] if is_observed(*leaves, *routing[1:]) else _Direct.apply(*arguments)


def _part_count(pair: bool, width: int, recipe: str) -> int:
    return 2 if pair or width % FUSED_RECIPES[recipe].JOINED_MULTIPLE else 1


def _as_parts(weights: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    return weights if len(weights) == count else weights[0].tensor_split(count, dim=1)


def _cast(
    weights: Sequence[Tensor], count: int, recipe: str, step: Step, *, forward: bool, backward: bool
) -> weight_casts.Casts:
    def cast(forward: bool, backward: bool) -> weight_casts.Casts:
        return FUSED_RECIPES[recipe].cast_weights(
            _as_parts(weights, count), step.x.dtype, step.backend, forward=forward, backward=backward
        )

    if weights[0].dtype == FUSED_RECIPES[recipe].NATIVE_DTYPE:
        return cast(forward, backward)
    return weight_casts.reuse(weights, (recipe, count, step.x.dtype), cast, forward, backward)


def _empty_hidden(x: Tensor, rows: int, pair: bool, width: int, recipe: str) -> list[Tensor]:
    count = _part_count(pair, width, recipe)
    return [x.new_empty((rows, 2 // count * width), dtype=torch.bfloat16) for _ in range(count)]


def _forward(
    x: Tensor,
    row_weights: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    token_of_row: Tensor,
    row_of_slot: Tensor,
    offs: Tensor,
    recipe: str,
    backend: str,
    keep: bool,
) -> list[Tensor]:
    """The output, the table of row blocks, what goes into SwiGLU, and any cast weights to keep."""
    blocks = plan_blocks(offs, len(token_of_row), backend)
    step = Step(x, row_weights, token_of_row, row_of_slot, blocks, backend)
    hidden = _empty_hidden(x, blocks.rows, up is not None, down.shape[2], recipe)
    gate_up = [gate] if up is None else [gate, up]
    gate_up_cast, gate_up_kept = _cast(gate_up, len(hidden), recipe, step, forward=True, backward=keep)
    down_cast, down_kept = _cast([down], 1, recipe, step, forward=True, backward=keep)
    rows, out = step.empty_rows(x.shape[1]), x.new_empty(x.shape)
    FUSED_RECIPES[recipe].forward(step, gate_up_cast, down_cast, hidden, rows)
    kernels(backend).sum_rows([rows], row_of_slot, out)
    return [out, blocks.table, *hidden, *(gate_up_kept + down_kept if keep else ())]


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    x, _, gate, up, down, token_of_row, _, offs, recipe, _, keep = arguments
    blocks = empty_blocks(offs, token_of_row.shape[0])
    hidden = _empty_hidden(x, blocks.rows, up is not None, down.shape[2], recipe)
    projections = (_as_parts([gate] if up is None else [gate, up], len(hidden)), [down]) if keep else ()
    kept = [tensor for parts in projections for tensor in FUSED_RECIPES[recipe].empty_kept(parts)]
    return [x.new_empty(x.shape), blocks.table, *hidden, *kept]


def _backward(
    grad: Tensor,
    saved: list[Tensor],
    recipe: str,
    backend: str,
    kept: bool,
    experts: int,
    width: int,
    pair: bool,
    wants_x: bool,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradient of the rows' weights, then those that are wanted: x's, gate's and up's, and down's."""
    fused, count = FUSED_RECIPES[recipe], _part_count(pair, width, recipe)
    x, row_weights, token_of_row, row_of_slot, table, *others = saved
    hidden, weights = others[:count], others[count:]
    step = Step(
        x, row_weights, token_of_row, row_of_slot, RowBlocks(table, len(token_of_row), experts), backend
    )
    if kept:
        gate_up, down = weights[: -fused.TENSORS_PER_CAST], weights[-fused.TENSORS_PER_CAST :]
    else:
        gate_up = _cast(weights[:-1], count, recipe, step, forward=False, backward=True)[1] if wants_x else []
        down = _cast(weights[-1:], 1, recipe, step, forward=False, backward=True)[1]
    gradients = _empty_gradients(x, experts, width, count, wants_x, gate_up_dtype, down_dtype)
    grad_weights = fused.backward(step, grad, gate_up, down, hidden, gradients)
    if len(gradients.gate_up) == 2 and not pair:
        gradients = gradients._replace(gate_up=[torch.cat(list(gradients.gate_up), dim=1)])
    return _flatten(grad_weights, gradients)


def _backward_shapes(grad: Tensor, saved: list[Tensor], *options: Any) -> list[Tensor]:
    experts, width, pair, *wanted = options[3:]
    gradients = _empty_gradients(saved[0], experts, width, 2 if pair else 1, *wanted)
    return _flatten(torch.empty_like(saved[1]), gradients)


def _empty_gradients(
    x: Tensor,
    experts: int,
    width: int,
    count: int,
    wants_x: bool,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
) -> Gradients:
    part = (experts, 2 // count * width, x.shape[1])
    return Gradients(
        x.new_empty(x.shape) if wants_x else None,
        [] if gate_up_dtype is None else [x.new_empty(part, dtype=gate_up_dtype) for _ in range(count)],
        None if down_dtype is None else x.new_empty((experts, x.shape[1], width), dtype=down_dtype),
    )


def _flatten(grad_weights: Tensor, gradients: Gradients) -> list[Tensor]:
    return [t for t in (grad_weights, gradients.x, *gradients.gate_up, gradients.down) if t is not None]


def _save(ctx: Any, arguments: tuple[Any, ...], results: list[Tensor]) -> None:
    x, row_weights, gate, up, down, token_of_row, row_of_slot, _, recipe, backend, keep = arguments
    gate_up = [gate] if up is None else [gate, up]
    ctx.save_for_backward(
        x, row_weights, token_of_row, row_of_slot, *results[1:], *(() if keep else (*gate_up, down))
    )
    ctx.options = (recipe, backend, keep, down.shape[0], down.shape[2], up is not None)
    gate_up_dtype = gate.dtype if any(weight.requires_grad for weight in gate_up) else None
    ctx.wanted = (x.requires_grad, gate_up_dtype, down.dtype if down.requires_grad else None)


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 11
    if torch.is_grad_enabled():
        raise RuntimeError("moe.experts has no second derivative, so its backward needs create_graph=False")
    backward = _backward_op if is_observed(grad) else _backward
    grad_weights, *others = backward(grad.to_dense(), list(ctx.saved_tensors), *ctx.options, *ctx.wanted)
    wants_x, wants_gate_up, wants_down = map(bool, ctx.wanted)
    wanted, gradients = (wants_x, wants_gate_up, wants_gate_up and ctx.options[-1], wants_down), iter(others)
    dx, *dweights = [next(gradients) if is_wanted else None for is_wanted in wanted]
    return (dx, grad_weights, *dweights, *(None,) * 6)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return results[0]

    backward = staticmethod(_differentiate)


_forward_op = torch.library.custom_op("narrowgauge::experts", _forward, mutates_args=())
_forward_op.register_fake(_forward_shapes)
differentiate_first_result(_forward_op, _save, _differentiate)
_backward_op = torch.library.custom_op("narrowgauge::experts_backward", _backward, mutates_args=())
_backward_op.register_fake(_backward_shapes)
