"""An all-reduce or reduce-scatter, then a bias, a residual and an RMSNorm: op, reference and gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.runtime.tracing import needs_op

# A row stays in registers.
_MAX_ROW_BYTES = 2**15


def reduce_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    call: Call,
    where: ops.Where,
) -> tuple[Tensor, Tensor]:
    """`call` is the reduction. Without a weight, the first result is empty."""
    run = _op if needs_op(f"{call.name}_rms_norm", x, weight, bias, residual) else _reduce_norm
    return run(x, weight, bias, residual, eps, call.scatter_dim, call.op, *where)


def _reduce_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    scatter_dim: int | None,
    op: str | None,
    group: str,
    ranks: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    call = Call(scatter_dim, op=op)
    normed, summed = _empty_results(x, weight, residual, call.chunk_shape(x.shape, ranks))
    member = find_member(group)
    transport = member.kernels(x.device, backend)
    if transport is not None and 0 < x.shape[-1] * x.itemsize <= _MAX_ROW_BYTES:
        from narrowgauge.fused.norm import portable

        portable.reduce_norm(transport, x, weight, bias, residual, eps, call, normed, summed)
        return normed, summed
    total = member.transport(x.device, backend).dense(x, call).float()
    for addend in (bias, residual):
        if addend is not None:
            total += addend
    summed.copy_(total)
    if weight is not None:
        normed.copy_(summed * _inverse_rms(summed, eps) * weight)
    return normed, summed


def _empty_results(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    dtype = torch.float32 if residual is not None and residual.dtype == torch.float32 else x.dtype
    return x.new_empty(0 if weight is None else shape), x.new_empty(shape, dtype=dtype)


def _reduction(scatter_dim: int | None, op: str | None, *where: Any) -> tuple[Call, ops.Where]:
    """From the op's arguments after `eps`."""
    return Call(scatter_dim, op=op), ops.Where(*where)


def _fake(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, eps: float, *options: Any
) -> tuple[Tensor, Tensor]:
    call, where = _reduction(*options)
    return _empty_results(x, weight, residual, call.chunk_shape(x.shape, where.ranks))


def _inverse_rms(summed: Tensor, eps: float) -> Tensor:
    return (summed.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, _, ctx.eps, *options = inputs
    ctx.dtype, (ctx.call, ctx.where) = x.dtype, _reduction(*options)
    ctx.save_for_backward(weight, None if weight is None else output[1])


def _differentiate(ctx: Any, d_normed: Tensor, d_summed: Tensor) -> tuple[Tensor | None, ...]:
    (weight, summed), needs = ctx.saved_tensors, ctx.needs_input_grad
    total, d_weight = d_summed.float(), None
    if weight is not None:
        inverse = _inverse_rms(summed, ctx.eps)
        unit, d_unit = summed * inverse, d_normed.float() * weight
        total = total + (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * inverse
        d_weight = (d_normed * unit).sum_to_size(weight.shape) if needs[1] else None
    dx = None
    if needs[0]:
        share = total / ctx.where.ranks if ctx.call.op == "avg" else total
        adjoint = Call(op="sum") if ctx.call.scatter_dim is None else Call(gather_dim=0)
        dx = ops.dense(share.to(ctx.dtype), adjoint, ctx.where)
    d_bias = total.sum_to_size(total.shape[-1:]) if needs[2] else None
    return dx, d_weight, d_bias, total if needs[3] else None, *[None] * (len(needs) - 4)


_op = ops.define("reduce_norm", _reduce_norm)
_op.register_fake(_fake)
_op.register_autograd(_differentiate, setup_context=_save)
