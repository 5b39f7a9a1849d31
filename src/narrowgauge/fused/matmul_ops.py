"""The fused GEMMs as custom ops: which path each takes, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.core.backend import implementation
from narrowgauge.fused import gather_matmul as gathering
from narrowgauge.runtime.tracing import needs_op

# With fewer, much of every tile would be padding.
_MIN_ROWS = 128
# Offsets within a tile are 32-bit.
_MAX_COLUMNS = 2**25


def gather_matmul(a: Tensor, b: Tensor, wire: str | None, where: ops.Where) -> Tensor:
    return (_gather_op if needs_op("all_gather_matmul", a, b) else _gather_matmul)(a, b, wire, *where)


def matmul_reduce(a: Tensor, b: Tensor, scatters: bool, where: ops.Where) -> Tensor:
    return (_reduce_op if needs_op("a fused matmul", a, b) else _matmul_reduce)(a, b, scatters, *where)


def _gather_matmul(a: Tensor, b: Tensor, wire: str | None, group: str, ranks: int, backend: str) -> Tensor:
    out = _empty_gathered(a, b, wire, group, ranks)
    gathering.multiply(find_member(group), a, b, wire is not None, out, backend)
    return out


def _matmul_reduce(a: Tensor, b: Tensor, scatters: bool, group: str, ranks: int, backend: str) -> Tensor:
    """Ranks must take the same path, so it cannot depend on K."""
    member, rows, about = find_member(group), a.flatten(0, -2), a.shape[:-1]
    transport = member.kernels(a.device, backend)
    has_tiles = len(rows) >= _MIN_ROWS and len(rows) % ranks == 0 and 0 < b.shape[1] < _MAX_COLUMNS
    if transport is None or ranks == 1 or a.itemsize != 2 or not has_tiles:
        partial = torch.mm(rows, b, out=a.new_empty(len(rows), b.shape[1])).view(*about, b.shape[1])
        return member.transport(a.device, backend).dense(partial, Call(0 if scatters else None, op="sum"))
    out = _empty_reduced(a, b, scatters, group, ranks)
    name = "matmul_reduce_scatter" if scatters else "matmul_all_reduce"
    tag = transport.make_tag(name, a.dtype, about, b.shape[1], backend)
    kernels = implementation("narrowgauge.fused.matmul_reduce", backend)
    kernels.multiply(transport, rows, b, out.flatten(0, -2), tag)
    return out


def _empty_gathered(a: Tensor, b: Tensor, wire: str | None, group: str, ranks: int, *_: object) -> Tensor:
    return a.new_empty((ranks * a.shape[0], *a.shape[1:-1], b.shape[1]))


def _empty_reduced(a: Tensor, b: Tensor, scatters: bool, group: str, ranks: int, *_: object) -> Tensor:
    return a.new_empty((a.shape[0] // ranks if scatters else a.shape[0], *a.shape[1:-1], b.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.option, *where = inputs
    ctx.where = ops.Where(*where)
    ctx.save_for_backward(a, b)


def _differentiate_gather(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """a is gathered again, rather than saved for backward."""
    (a, b), needs = ctx.saved_tensors, ctx.needs_input_grad
    da = matmul_reduce(grad, b.T, True, ctx.where) if needs[0] else None
    db = _wgrad(ops.dense(a, Call(gather_dim=0, wire=ctx.option), ctx.where), grad) if needs[1] else None
    return da, db, *[None] * 4


def _differentiate_reduce(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), needs = ctx.saved_tensors, ctx.needs_input_grad
    whole = ops.dense(grad, Call(gather_dim=0) if ctx.option else Call(op="sum"), ctx.where)
    return whole @ b.T if needs[0] else None, _wgrad(a, whole) if needs[1] else None, *[None] * 4


def _wgrad(a: Tensor, grad: Tensor) -> Tensor:
    return a.flatten(0, -2).T @ grad.flatten(0, -2)


_gather_op = ops.define("all_gather_matmul", _gather_matmul)
_gather_op.register_fake(_empty_gathered)
_gather_op.register_autograd(_differentiate_gather, setup_context=_save)
_reduce_op = ops.define("matmul_reduce", _matmul_reduce)
_reduce_op.register_fake(_empty_reduced)
_reduce_op.register_autograd(_differentiate_reduce, setup_context=_save)
