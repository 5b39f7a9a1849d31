"""The public collectives and their checks. All are differentiable, and return new tensors."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm import ops
from narrowgauge.comm.calls import OPS, REDUCIBLE, Call, Ragged
from narrowgauge.comm.members import resolve_group
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_dtype,
    check_integer,
    check_shape,
    check_tensor,
)
from narrowgauge.runtime.compat.views import reshape_result


def all_reduce(
    x: Tensor, *, op: str = "sum", group: ProcessGroup | None = None, wire: str | None = None
) -> Tensor:
    """Reduce the ranks' tensors elementwise. Every rank gets the same bits.

    Args:
        x: bfloat16, float16, float32, float64, int32 or int64.
        op: "sum", "avg", "max" or "min".
        group: A ProcessGroup; by default, all ranks.
        wire: "int8", "fp8" or "mxfp8", to send only that format. It rounds each x, and the result.
    """
    _check_reduction(x, op, wire)
    return _run(x, Call(op=op, wire=wire), group)


def all_gather(
    x: Tensor, *, dim: int = 0, group: ProcessGroup | None = None, wire: str | None = None
) -> Tensor:
    """Concatenate the ranks' tensors, of any dtype, along `dim`. A wire rounds this rank's part too."""
    check_input(x, wire)
    x = x[None] if x.dim() == 0 else x
    return _run(x, Call(gather_dim=_wrap_dim("dim", dim, x), wire=wire), group)


def reduce_scatter(
    x: Tensor, *, dim: int = 0, op: str = "sum", group: ProcessGroup | None = None, wire: str | None = None
) -> Tensor:
    """Rank r gets chunk r of `all_reduce(x)` along `dim`. A wire rounds only the inputs."""
    _check_reduction(x, op, wire)
    return _run(x, Call(scatter_dim=_wrap_dim("dim", dim, x), op=op, wire=wire), group)


def all_to_all(
    x: Tensor,
    *,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    group: ProcessGroup | None = None,
    wire: str | None = None,
) -> Tensor:
    """Rank r gets chunk r along `scatter_dim` from every rank, concatenated along `gather_dim`."""
    check_input(x, wire)
    dims = _wrap_dim("scatter_dim", scatter_dim, x), _wrap_dim("gather_dim", gather_dim, x)
    return _run(x, Call(*dims, wire=wire), group)


def broadcast(x: Tensor, *, src: int = 0, group: ProcessGroup | None = None) -> Tensor:
    """The tensor of `src`, a rank within the group. The others pass one of the same shape and dtype."""
    check_input(x)
    check_integer("src", src, 0, resolve_group(group).size() - 1)
    return _run(x, Call(src=int(src)), group)


def all_to_all_v(
    x: Tensor, splits: Tensor, *, capacity: int, group: ProcessGroup | None = None, wire: str | None = None
) -> tuple[Tensor, Tensor]:
    """Send `splits[r]` rows to each rank r. Returns `capacity` rows, and the number that came from each rank.

    The rows that came are in rank order, and zeros follow them. If any rank is sent more than its capacity,
    that is a fault on every rank.

    Args:
        x: (T, ...), with its rows ordered by destination. T may differ by rank, and exceed the splits.
        splits: (ranks,), int32 or int64, on x's device.
    """
    capacity, group = _check_rows(x, capacity, wire), resolve_group(group)
    check_tensor("splits", splits, [torch.int32, torch.int64])
    check_shape("splits", splits, ranks=group.size())
    check_device("splits", splits, x.device)
    return ops.ragged(x, splits, capacity, Ragged(wire=wire), ops.locate(group, x))


def all_gather_v(
    x: Tensor, *, capacity: int, group: ProcessGroup | None = None, wire: str | None = None
) -> tuple[Tensor, Tensor]:
    """Gather rows whose number differs by rank. Returns `capacity` rows, and each rank's number as int64.

    The rows are in rank order, and zeros follow them. More than a rank's capacity is a fault on every rank.
    """
    capacity, where = _check_rows(x, capacity, wire), ops.locate(group, x)
    splits = x.new_full((where.ranks,), x.shape[0], dtype=torch.int64)
    return ops.ragged(x, splits, capacity, Ragged("all_gather_v", wire), where)


def ring_shift(
    x: Tensor, *, shift: int = 1, group: ProcessGroup | None = None, wire: str | None = None
) -> Tensor:
    """Send x to rank `r + shift`, and return that of rank `r - shift`, modulo the group's size."""
    check_input(x, wire)
    check_integer("shift", shift, -(2**31))
    group = resolve_group(group)
    ranks, shift = group.size(), int(shift) % group.size()
    splits = x.new_zeros(ranks, dtype=torch.int32)
    splits[(group.rank() + shift) % ranks].fill_(1)
    call = Ragged("ring_shift", wire, shift)
    return reshape_result(ops.ragged(x[None], splits, 1, call, ops.locate(group, x))[0], x.shape)


def _check_rows(x: Tensor, capacity: int, wire: str | None) -> int:
    check_input(x, wire)
    if x.dim() == 0:
        raise ValueError("x must have rows; got a tensor without dimensions")
    check_integer("capacity", capacity, 0)
    # A kernel cannot take a NumPy integer.
    return torch.sym_int(capacity)


def _run(x: Tensor, call: Call, group: ProcessGroup | None) -> Tensor:
    where = ops.locate(group, x)
    if call.scatter_dim is not None and x.shape[call.scatter_dim] % where.ranks:
        raise ValueError(
            f"the {where.ranks} ranks must divide dimension {call.scatter_dim} of x; got {tuple(x.shape)}"
        )
    return ops.dense(x, call, where)


def check_input(x: Tensor, wire: str | None = None) -> None:
    check_tensor("x", x, None)
    if x.is_quantized:
        raise TypeError("x must be a plain tensor; got one of torch's quantized ones")
    if wire is not None:
        check_choice("wire", wire, WIRES)
        check_dtype("x, to cross a wire,", x.dtype)


def _check_reduction(x: Tensor, op: str, wire: str | None) -> None:
    check_tensor("x", x, REDUCIBLE)
    check_choice("op", op, OPS)
    if op == "avg" and not x.is_floating_point():
        raise TypeError(f"op='avg' needs floating-point numbers; got {x.dtype}")
    check_input(x, wire)
    if wire is not None and op in ("max", "min"):
        raise ValueError(f"a wire needs op='sum' or 'avg'; got {op!r}")


def _wrap_dim(name: str, dim: int, x: Tensor) -> int:
    if x.dim() == 0:
        raise ValueError("x must have a dimension to cut; got a tensor without any")
    check_integer(name, dim, -x.dim(), x.dim() - 1)
    return int(dim) % x.dim()
