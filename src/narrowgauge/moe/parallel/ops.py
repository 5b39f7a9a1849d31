"""A dispatcher's methods as differentiable operations. Dispatch and combine are each other's gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.choice import open_dispatcher
from narrowgauge.moe.parallel.plan import DispatchPlan
from narrowgauge.runtime.tracing import needs_op


def send(
    x: Tensor, expert_weights: Tensor, plan: DispatchPlan, wire: str | None, *, is_padded: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows that arrive, the experts' offsets, and each row's expert and weight."""
    offs, expert_of_row = _lay_out(plan.tensors[0], plan.capacity, is_padded)
    row_weights = dispatch(expert_weights.float(), plan, None)
    return dispatch(x, plan, expert_of_row, wire), offs, expert_of_row, row_weights


def dispatch(x: Tensor, plan: DispatchPlan, expert_of_row: Tensor | None, wire: str | None = None) -> Tensor:
    """Tokens to rows, or without `expert_of_row` a float32 for each slot to one for each row."""
    run = _dispatch_op if needs_op("moe.dispatch", x, *plan.tensors) else _dispatch
    return run(x, plan.tensors, expert_of_row, wire, plan.capacity, *plan.where)


def combine(
    rows: Tensor,
    plan: DispatchPlan,
    expert_of_row: Tensor | None,
    wire: str | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The other way. The wire is for the gradient: sums never cross one."""
    run = _combine_op if needs_op("moe.combine", rows, row_weights, *plan.tensors) else _combine
    return run(rows, row_weights, plan.tensors, expert_of_row, wire, plan.capacity, *plan.where)


def sum_gradient(shared: Tensor, group: ProcessGroup) -> Tensor:
    """For what every rank holds a copy of. Its gradient becomes that of the sum of all ranks' losses."""
    return _SumGradient.apply(shared, *ops.locate(group, shared)) if shared.requires_grad else shared


def _lay_out(ends: Tensor, capacity: int, is_padded: bool) -> tuple[Tensor, Tensor]:
    """The offsets, and each row's expert."""
    local = ends.shape[0]
    if not is_padded:
        row = torch.arange(capacity, dtype=ends.dtype, device=ends.device)
        expert = torch.searchsorted(ends, row, right=True, out_int32=True)
        return ends, expert.masked_fill_(expert == local, -1)
    expert, place = (
        torch.arange(n, dtype=ends.dtype, device=ends.device) for n in (local, capacity // local)
    )
    counts = torch.nn.functional.pad(ends, (1, 0)).diff()
    return (expert + 1) * (capacity // local), expert[:, None].where(place < counts[:, None], -1).flatten()


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: Tensor, *where: Any) -> Tensor:
        ctx.where = where
        return shared.view_as(shared)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ops.dense(grad, Call(op="sum"), ops.Where(*ctx.where)), None, None, None


def _dispatch(
    x: Tensor,
    plan: list[Tensor],
    expert_of_row: Tensor | None,
    wire: str | None,
    capacity: int,
    group: str | None,
    ranks: int,
    backend: str,
) -> Tensor:
    dispatcher = open_dispatcher([each.contiguous() for each in plan], capacity, group, backend)
    rows = _dispatch_shape(x, plan, expert_of_row, wire, capacity)
    if expert_of_row is None:
        dispatcher.dispatch_weights(x, rows)
    else:
        dispatcher.dispatch(x, rows, wire)
        kernels(backend).clear_rows(expert_of_row.contiguous(), rows)
    return rows


def _combine(
    rows: Tensor,
    row_weights: Tensor | None,
    plan: list[Tensor],
    expert_of_row: Tensor | None,
    wire: str | None,
    capacity: int,
    group: str | None,
    ranks: int,
    backend: str,
) -> Tensor:
    dispatcher = open_dispatcher([each.contiguous() for each in plan], capacity, group, backend)
    out = _combined_shape(rows, row_weights, plan, expert_of_row)
    if expert_of_row is None:
        dispatcher.combine_weights(rows.contiguous(), out)
    else:
        dispatcher.combine(
            [rows.contiguous()], None if row_weights is None else row_weights.contiguous(), out
        )
    return out


def _dispatch_shape(
    x: Tensor, plan: list[Tensor], expert_of_row: Tensor | None, wire: str | None, capacity: int, *_: object
) -> Tensor:
    return x.new_empty(capacity if expert_of_row is None else (capacity, x.shape[1]))


def _combined_shape(
    rows: Tensor, _: object, plan: list[Tensor], expert_of_row: Tensor | None, *__: object
) -> Tensor:
    tokens, slots = plan[1].shape
    return rows.new_empty((tokens, slots if expert_of_row is None else rows.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, plan, expert_of_row, ctx.wire, ctx.capacity = inputs[:-3]
    ctx.where, row_weights = ops.Where(*inputs[-3:]), operands[1] if len(operands) > 1 else None
    rows = operands[0] if row_weights is not None and row_weights.requires_grad else None
    ctx.save_for_backward(rows, row_weights, expert_of_row, *plan)


def _differentiate_dispatch(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    _, _, expert_of_row, *plan = ctx.saved_tensors
    dx = combine(grad, DispatchPlan(plan, ctx.capacity, ctx.where), expert_of_row, ctx.wire)
    return dx, [None] * len(plan), *[None] * 6


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rows, row_weights, expert_of_row, *plan = ctx.saved_tensors
    grad_rows, grad_weights = (
        dispatch(grad, DispatchPlan(plan, ctx.capacity, ctx.where), expert_of_row, ctx.wire),
        None,
    )
    if rows is not None:
        # A product of two float16s may overflow it, and unused rows may hold anything.
        terms = grad_rows * (rows.float() if rows.dtype == torch.float16 else rows)
        grad_weights = terms.sum(1, dtype=torch.float32).masked_fill(expert_of_row < 0, 0)
    if row_weights is not None:
        grad_rows = grad_rows * row_weights[:, None].to(grad_rows.dtype)
    return grad_rows, grad_weights, [None] * len(plan), *[None] * 6


_dispatch_op, _combine_op = ops.define("dispatch", _dispatch), ops.define("combine", _combine)
_dispatch_op.register_fake(_dispatch_shape)
_combine_op.register_fake(_combined_shape)
_dispatch_op.register_autograd(_differentiate_dispatch, setup_context=_save)
_combine_op.register_autograd(_differentiate_combine, setup_context=_save)
