"""A plan's exchanges as differentiable operations. Spreading and collecting are each other's gradients."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.core.tracing import needs_op
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.exchange import open_exchange
from narrowgauge.moe.parallel.plan import Plan


def send(
    x: Tensor, expert_weights: Tensor, plan: Plan, wire: str | None, *, is_padded: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows that arrive, the experts' offsets, and each row's expert and weight."""
    offs, expert_of_row = _lay_out(plan.tensors[0], plan.capacity, is_padded)
    row_weights = spread(expert_weights.float(), plan, None)
    return spread(x, plan, expert_of_row, wire), offs, expert_of_row, row_weights


def spread(x: Tensor, plan: Plan, expert_of_row: Tensor | None, wire: str | None = None) -> Tensor:
    """Tokens to rows, or without `expert_of_row` a float32 for each slot to one for each row."""
    run = _spread_op if needs_op("moe.dispatch", x, *plan.tensors) else _spread
    return run(x, plan.tensors, expert_of_row, wire, plan.capacity, *plan.where)


def collect(
    rows: Tensor,
    plan: Plan,
    expert_of_row: Tensor | None,
    wire: str | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The other way. The wire is for the gradient: sums never cross one."""
    run = _collect_op if needs_op("moe.combine", rows, row_weights, *plan.tensors) else _collect
    return run(rows, row_weights, plan.tensors, expert_of_row, wire, plan.capacity, *plan.where)


def sum_gradient(shared: Tensor, group: Any) -> Tensor:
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


def _spread(
    x: Tensor,
    plan: list[Tensor],
    expert_of_row: Tensor | None,
    wire: str | None,
    capacity: int,
    group: str,
    ranks: int,
    backend: str,
) -> Tensor:
    exchange = open_exchange(plan, capacity, group, backend)
    if expert_of_row is None:
        return exchange.spread_slots(x.contiguous())
    rows = x.new_empty((capacity, x.shape[1]))
    exchange.spread(x.contiguous(), rows, wire)
    kernels(backend).clear_rows(expert_of_row, rows)
    return rows


def _collect(
    rows: Tensor,
    row_weights: Tensor | None,
    plan: list[Tensor],
    expert_of_row: Tensor | None,
    wire: str | None,
    capacity: int,
    group: str,
    ranks: int,
    backend: str,
) -> Tensor:
    exchange = open_exchange(plan, capacity, group, backend)
    if expert_of_row is None:
        return exchange.collect_slots(rows.contiguous())
    out = _collected_shape(rows, row_weights, plan, expert_of_row)
    exchange.collect([rows.contiguous()], None if row_weights is None else row_weights.contiguous(), out)
    return out


def _spread_shape(
    x: Tensor, plan: list[Tensor], expert_of_row: Tensor | None, wire: str | None, capacity: int, *_: Any
) -> Tensor:
    return x.new_empty(capacity if expert_of_row is None else (capacity, x.shape[1]))


def _collected_shape(
    rows: Tensor, _: Any, plan: list[Tensor], expert_of_row: Tensor | None, *__: Any
) -> Tensor:
    tokens, slots = plan[1].shape
    return rows.new_empty((tokens, slots if expert_of_row is None else rows.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, plan, expert_of_row, ctx.wire, ctx.capacity = inputs[:-3]
    ctx.where, row_weights = ops.Where(*inputs[-3:]), operands[1] if len(operands) > 1 else None
    rows = operands[0] if row_weights is not None and row_weights.requires_grad else None
    ctx.save_for_backward(rows, row_weights, expert_of_row, *plan)


def _differentiate_spread(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    _, _, expert_of_row, *plan = ctx.saved_tensors
    dx = collect(grad, Plan(plan, ctx.capacity, ctx.where), expert_of_row, ctx.wire)
    return dx, [None] * len(plan), *[None] * 6


def _differentiate_collect(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rows, row_weights, expert_of_row, *plan = ctx.saved_tensors
    grad_rows, grad_weights = spread(grad, Plan(plan, ctx.capacity, ctx.where), expert_of_row, ctx.wire), None
    if rows is not None:
        # A product of two float16s may overflow it, and unused rows may hold anything.
        terms = grad_rows * (rows.float() if rows.dtype == torch.float16 else rows)
        grad_weights = terms.sum(1, dtype=torch.float32).masked_fill(expert_of_row < 0, 0)
    if row_weights is not None:
        grad_rows = grad_rows * row_weights[:, None].to(grad_rows.dtype)
    return grad_rows, grad_weights, [None] * len(plan), *[None] * 6


_spread_op, _collect_op = ops.define("spread", _spread), ops.define("collect", _collect)
_spread_op.register_fake(_spread_shape)
_collect_op.register_fake(_collected_shape)
_spread_op.register_autograd(_differentiate_spread, setup_context=_save)
_collect_op.register_autograd(_differentiate_collect, setup_context=_save)
