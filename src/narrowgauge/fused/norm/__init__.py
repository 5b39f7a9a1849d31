"""An all-reduce that ends in a bias, a residual and an RMSNorm: its op, reference and gradient."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.core.tracing import needs_op

_SUM = Call(op="sum")
# A row stays in registers.
_MAX_ROW_BYTES = 2**15


def all_reduce_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    where: ops.Where,
) -> tuple[Tensor, Tensor]:
    """Without a weight, the first result is empty."""
    run = _op if needs_op("all_reduce_rms_norm", x, weight, bias, residual) else _all_reduce_norm
    return run(x, weight, bias, residual, eps, *where)


def _all_reduce_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    group: str,
    ranks: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    member, (normed, summed) = find_member(group), _empty_results(x, weight, bias, residual)
    transport = member.kernels(x.device, backend)
    if transport is not None and 0 < x.shape[-1] * x.itemsize <= _MAX_ROW_BYTES:
        from narrowgauge.fused.norm import portable

        portable.all_reduce_norm(transport, x, weight, bias, residual, eps, normed, summed)
        return normed, summed
    total = member.transport(x.device, backend).dense(x, _SUM).float()
    for addend in (bias, residual):
        if addend is not None:
            total += addend
    summed.copy_(total)
    if weight is not None:
        normed.copy_(summed * _inverse_rms(summed, eps) * weight)
    return normed, summed


def _empty_results(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    dtype = torch.float32 if residual is not None and residual.dtype == torch.float32 else x.dtype
    return x.new_empty(0 if weight is None else x.shape), x.new_empty(x.shape, dtype=dtype)


def _inverse_rms(summed: Tensor, eps: float) -> Tensor:
    return (summed.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, _, ctx.eps, *where = inputs
    ctx.dtype, ctx.where = x.dtype, ops.Where(*where)
    ctx.save_for_backward(weight, None if weight is None else output[1])


def _differentiate(ctx: Any, d_normed: Tensor, d_summed: Tensor) -> tuple[Tensor | None, ...]:
    (weight, summed), needs = ctx.saved_tensors, ctx.needs_input_grad
    total, d_weight = d_summed.float(), None
    if weight is not None:
        inverse = _inverse_rms(summed, ctx.eps)
        unit, d_unit = summed * inverse, d_normed.float() * weight
        total = total + (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * inverse
        d_weight = (d_normed * unit).sum_to_size(weight.shape) if needs[1] else None
    dx = ops.dense(total.to(ctx.dtype), _SUM, ctx.where) if needs[0] else None
    d_bias = total.sum_to_size(total.shape[-1:]) if needs[2] else None
    return dx, d_weight, d_bias, total if needs[3] else None, *[None] * 4


_op = ops.define("all_reduce_norm", _all_reduce_norm)
_op.register_fake(_empty_results)
_op.register_autograd(_differentiate, setup_context=_save)
