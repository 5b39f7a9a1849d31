"""`ng.syrk`: its checks, its custom op and its gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_device, check_number, check_tensor
from narrowgauge.gemm.syrk import SyrkArgs, triangular_gemm
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import needs_op


def syrk(a: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """`alpha * a @ a.mT + beta * c`, for about half the work. Differentiable in `a` and `c`.

    It accumulates in float32 and rounds once. The result is bfloat16, row-major and exactly symmetric.

    Args:
        a: (..., N, K), bfloat16, with any strides.
        c: (..., N, N), bfloat16. It must be symmetric, which is not checked. With `beta=0` it is not read.
    """
    check_tensor("a", a, [torch.bfloat16])
    if a.dim() < 2:
        raise ValueError(f"a must have shape (..., N, K); got {tuple(a.shape)}")
    check_number("alpha", alpha)
    check_number("beta", beta)
    shape = (*a.shape[:-1], a.shape[-2])
    if c is not None:
        check_tensor("c", c, [torch.bfloat16])
        check_device("c", c, a.device)
        if c.shape != shape:
            raise ValueError(f"c must have the result's shape, {shape}; got {tuple(c.shape)}")
    elif beta != 0:
        raise ValueError(f"beta scales c, so it must be 0 without one; got {beta}")
    matrices = math.prod(a.shape[:-2])
    a = a.reshape(matrices, *a.shape[-2:])
    c = None if c is None or beta == 0 else c.reshape(matrices, *shape[-2:])
    arguments = (a, c, float(alpha), float(beta), choose_backend(a.device))
    return (_op if needs_op("syrk", a, c) else _planned)(*arguments)[0].view(shape)


def _syrk(a: Tensor, c: Tensor | None, alpha: float, beta: float, backend: str) -> list[Tensor]:
    return [triangular_gemm(SyrkArgs(a, a, c, alpha, beta), backend)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    a, _, ctx.alpha, ctx.beta, _ = inputs
    ctx.save_for_backward(a)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    (grad,), (a,) = grads, ctx.saved_tensors
    da = (grad + grad.mT) @ a * ctx.alpha if ctx.needs_input_grad[0] else None
    return da, grad * ctx.beta if ctx.needs_input_grad[1] else None, None, None, None


_planned = planned(_syrk)
_op = torch.library.custom_op("narrowgauge::syrk", _syrk, mutates_args=())
_op.register_fake(lambda a, *_: [SyrkArgs(a, a).empty_result()])
_op.register_autograd(_differentiate, setup_context=_save)
