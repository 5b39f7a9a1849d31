"""The collectives as custom ops, and their gradients.

Each gradient is that of the sum of all ranks' losses, and crosses the link in the same format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm import ordering
from narrowgauge.comm.calls import REDUCIBLE, Call, Ragged
from narrowgauge.comm.members import find_member, resolve_group
from narrowgauge.core.backend import choose_backend
from narrowgauge.runtime.tracing import needs_op


class Where(NamedTuple):
    """The last arguments of every op. They are the same on all ranks."""

    group: str
    ranks: int
    backend: str


def locate(group: ProcessGroup | None, x: Tensor) -> Where:
    group = resolve_group(group)
    return Where(group.group_name, group.size(), choose_backend(x.device))


def define(name: str, function: Callable[..., Any]) -> torch.library.CustomOpDef:
    """An op that other ranks wait for."""
    op = torch.library.custom_op(f"narrowgauge::{name}", function, mutates_args=())
    ordering.protect(getattr(torch.ops.narrowgauge, name).default)
    return op


def dense(x: Tensor, call: Call, where: Where) -> Tensor:
    run = _dense_op if needs_op(call.name, x) else _dense
    return run(x, call.scatter_dim, call.gather_dim, call.op, call.src, call.wire, *where)


def ragged(x: Tensor, splits: Tensor, capacity: int, call: Ragged, where: Where) -> tuple[Tensor, Tensor]:
    run = _ragged_op if needs_op(call.name, x, splits) else _ragged
    return run(x, splits, capacity, *call, *where)


def _dense(
    x: Tensor,
    scatter_dim: int | None,
    gather_dim: int | None,
    op: str | None,
    src: int | None,
    wire: str | None,
    group: str,
    ranks: int,
    backend: str,
) -> Tensor:
    member, call = find_member(group), Call(scatter_dim, gather_dim, op, src if op is None else None, wire)
    out = member.transport(x.device, backend).dense(x.resolve_conj(), call)
    # A reduction to `src` is a broadcast's gradient. Were the zeros outside the op, a compiler would drop it.
    return out.zero_() if op is not None and src not in (None, member.rank) else out


def _fake_dense(x: Tensor, *others: Any) -> Tensor:
    call, where = Call(*others[:5]), Where(*others[5:])
    return x.new_empty(call.result_shape(x.shape, where.ranks))


def _save_dense(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.call, ctx.where = Call(*inputs[1:6]), Where(*inputs[6:])
    if ctx.call.op in ("max", "min"):
        ctx.save_for_backward(inputs[0], output)


def _differentiate_dense(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    call: Call = ctx.call
    only_moves = call.scatter_dim is not None or (call.src is not None and call.op is not None)
    op = None if only_moves else "avg" if call.op == "avg" else "sum"
    adjoint = Call(call.gather_dim, call.scatter_dim, op, call.src, call.wire)
    if grad.is_complex():
        dx = torch.view_as_complex(dense(torch.view_as_real(grad.resolve_conj()), adjoint, ctx.where))
    else:
        dx = dense(grad if grad.dtype in REDUCIBLE else grad.float(), adjoint, ctx.where)
    if call.op == "avg" and op is None:
        dx = dx / ctx.where.ranks
    elif call.op in ("max", "min"):
        x, out = ctx.saved_tensors
        chosen = x == (out if call.scatter_dim is None else dense(out, adjoint, ctx.where))
        dx = torch.where(chosen, dx / dense(chosen.int(), Call(op="sum"), ctx.where), 0)
    return dx, *[None] * 8


def _ragged(
    x: Tensor,
    splits: Tensor,
    capacity: int,
    name: str,
    wire: str | None,
    shift: int,
    group: str,
    ranks: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    transport = find_member(group).transport(x.device, backend)
    return transport.ragged(x.resolve_conj(), splits, capacity, Ragged(name, wire, shift))


def _fake_ragged(x: Tensor, splits: Tensor, capacity: int, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty((capacity, *x.shape[1:])), splits.new_empty(splits.shape)


def _save_ragged(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rows, ctx.call, ctx.where = inputs[0].shape[0], Ragged(*inputs[3:6]), Where(*inputs[6:])
    ctx.save_for_backward(output[1])


def _differentiate_ragged(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (received,), call, ranks = ctx.saved_tensors, ctx.call, ctx.where.ranks
    if call.gathers:
        terms = ragged(grad, received, ranks * ctx.rows, Ragged(wire=call.wire), ctx.where)[0]
        terms = terms if terms.dtype in REDUCIBLE or terms.is_complex() else terms.float()
        dx = terms.unflatten(0, (ranks, ctx.rows)).sum(0)
    else:
        dx = ragged(grad, received, ctx.rows, call, ctx.where)[0]
    return dx, *[None] * 8


_dense_op = define("dense_collective", _dense)
_dense_op.register_fake(_fake_dense)
_dense_op.register_autograd(_differentiate_dense, setup_context=_save_dense)
_ragged_op = define("all_to_all_v", _ragged)
_ragged_op.register_fake(_fake_ragged)
_ragged_op.register_autograd(_differentiate_ragged, setup_context=_save_ragged)
