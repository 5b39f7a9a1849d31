"""The public fused operations and their checks. All are differentiable."""

import math

from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.calls import Call
from narrowgauge.comm.ops import locate
from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_dtype,
    check_number,
    check_shape,
    check_tensor,
)
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.fused import matmul_ops, norm
from narrowgauge.runtime.tracing import autocast_dtype


def all_gather_matmul(
    a: Tensor, b: Tensor, *, group: ProcessGroup | None = None, recipe: str = "bf16"
) -> Tensor:
    """`all_gather(a) @ b`. On Hopper, tiles start as their rows arrive.

    Args:
        a: (M, ..., K), bfloat16, float16 or float32.
        b: (K, N), in a's dtype unless autocast is on. N may differ between ranks.
        recipe: "bf16" multiplies the operands as they are. "fp8" sends a as 1x128 blocks, and casts
            b to 128x128 blocks.
    """
    check_choice("recipe", recipe, ("bf16", "fp8"))
    a, b = _prepare(a, b)
    where = locate(group, a)
    _check_rows(where.ranks * math.prod(a.shape[:-1]))
    return matmul_ops.gather_matmul(a, b, "fp8" if recipe == "fp8" else None, where)


def matmul_reduce_scatter(a: Tensor, b: Tensor, *, group: ProcessGroup | None = None) -> Tensor:
    """`reduce_scatter(a @ b)`. Tiles are sent as they finish, rounded to a's dtype. K may differ by rank."""
    a, b = _prepare(a, b)
    where = locate(group, a)
    if a.shape[0] % where.ranks:
        raise ValueError(
            f"the group's {where.ranks} ranks must divide dimension 0 of a; got {tuple(a.shape)}"
        )
    return matmul_ops.matmul_reduce(a, b, True, where)


def matmul_all_reduce(a: Tensor, b: Tensor, *, group: ProcessGroup | None = None) -> Tensor:
    """`all_reduce(a @ b)`, in the manner of `matmul_reduce_scatter`, for any number of rows."""
    a, b = _prepare(a, b)
    return matmul_ops.matmul_reduce(a, b, False, locate(group, a))


def all_reduce_bias(x: Tensor, bias: Tensor, *, group: ProcessGroup | None = None) -> Tensor:
    """`all_reduce(x) + bias`, in x's dtype. x is (..., D) and `bias` is (D,)."""
    check_tensor("bias", bias)
    _check_addends(x, bias, None)
    return norm.reduce_norm(x, None, bias, None, 0.0, Call(op="sum"), locate(group, x))[1]


def all_reduce_rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(summed) * weight` and `summed`, which is `all_reduce(x) + bias + residual`.

    The first has x's dtype. The second is float32 if `residual` is, so that a float32 stream stays so.

    Args:
        x: (..., D), bfloat16, float16 or float32.
        weight, bias: (D,).
        residual: Of x's shape.
    """
    _check_addends(x, bias, residual)
    _check_vector("weight", weight, x)
    check_number("eps", eps, 0)
    return norm.reduce_norm(x, weight, bias, residual, float(eps), Call(op="sum"), locate(group, x))


def reduce_scatter_rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    op: str = "sum",
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """As `all_reduce_rms_norm`, for this rank's rows only: `summed` is `reduce_scatter(x) + bias + residual`.

    Args:
        x: (M, ..., D), bfloat16, float16 or float32. The ranks must divide M.
        weight, bias: (D,).
        residual: (M / ranks, ..., D), like the results.
        op: "sum" or "avg".
    """
    _check_addends(x, bias, None)
    _check_vector("weight", weight, x)
    check_number("eps", eps, 0)
    check_choice("op", op, ("sum", "avg"))
    where = locate(group, x)
    if x.dim() < 2 or x.shape[0] % where.ranks:
        raise ValueError(
            f"x must have shape (M, ..., D), where the {where.ranks} ranks divide M; got {tuple(x.shape)}"
        )
    _check_residual(residual, x, "the results'", (x.shape[0] // where.ranks, *x.shape[1:]))
    return norm.reduce_norm(x, weight, bias, residual, float(eps), Call(scatter_dim=0, op=op), where)


def _prepare(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor("a", a)
    check_tensor("b", b)
    if a.dim() < 2:
        raise ValueError(f"a must have shape (M, ..., K); got {tuple(a.shape)}")
    check_shape("b", b, K=a.shape[-1], N=None)
    check_device("b", b, a.device)
    if (dtype := autocast_dtype(a.device)) is not None:
        a, b = a.to(dtype), b.to(dtype)
    check_dtype("b, like a outside autocast,", b.dtype, [a.dtype])
    _check_rows(math.prod(a.shape[:-1]))
    return a, b


def _check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"the product may have at most {MAX_ROWS} rows; got {rows}")


def _check_addends(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    check_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape (..., D); got ()")
    if bias is not None:
        _check_vector("bias", bias, x)
    _check_residual(residual, x, "x's", tuple(x.shape))


def _check_residual(residual: Tensor | None, x: Tensor, whose: str, shape: tuple[int, ...]) -> None:
    if residual is not None:
        check_tensor("residual", residual)
        check_device("residual", residual, x.device)
        if residual.shape != shape:
            raise ValueError(f"residual must have {whose} shape, {shape}; got {tuple(residual.shape)}")


def _check_vector(name: str, vector: Tensor, x: Tensor) -> None:
    check_tensor(name, vector)
    check_shape(name, vector, D=x.shape[-1])
    check_device(name, vector, x.device)
