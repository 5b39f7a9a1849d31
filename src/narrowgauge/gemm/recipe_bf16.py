"""The "bf16" recipe: bfloat16 operands and float32 sums, with the same promises as the narrow recipes."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks, empty_blocks, plan_blocks
from narrowgauge.gemm.gradients import empty_gradients, is_transposed, needed_dtypes, only_needed
from narrowgauge.gemm.products import products


def grouped_mm(
    x: Tensor,
    w: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return _forward(x.bfloat16(), w.bfloat16(), bias, offs, out_dtype, backend)[0]


@torch.library.custom_op("narrowgauge::bf16_grouped_mm", mutates_args=())
def _forward(
    x: Tensor, w: Tensor, bias: Tensor | None, offs: Tensor, out_dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    blocks = plan_blocks(offs, x.shape[0], backend)
    out = x.new_empty((x.shape[0], w.shape[2]), dtype=out_dtype)
    products(backend).bf16_mm(x, w, blocks, bias, out)
    return out, blocks.table


@_forward.register_fake
def _(
    x: Tensor, w: Tensor, bias: Tensor | None, offs: Tensor, out_dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], w.shape[2]), dtype=out_dtype), empty_blocks(offs, x.shape[0]).table


@torch.library.custom_op("narrowgauge::bf16_grouped_mm_backward", mutates_args=())
def _backward(
    grad: Tensor,
    table: Tensor,
    x: Tensor,
    w: Tensor,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    transposed: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = RowBlocks(table, x.shape[0], w.shape[0])
    dx, dw, dbias = empty_gradients(grad, w.shape[0], w.shape[1], x_dtype, w_dtype, bias_dtype, transposed)
    rounded = grad.bfloat16()
    if x_dtype is not None:
        products(backend).bf16_mm(rounded, w.mT, blocks, None, dx)
    if w_dtype is not None:
        left, right, out = (rounded, x, dw.mT) if transposed else (x, rounded, dw)
        products(backend).bf16_weight_grad(left, right, blocks, out)
    if bias_dtype is not None:
        products(backend).sum_groups(grad, blocks, dbias)
    return dx, dw, dbias


@_backward.register_fake
def _(
    grad: Tensor,
    table: Tensor,
    x: Tensor,
    w: Tensor,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    transposed: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_gradients(grad, w.shape[0], w.shape[1], x_dtype, w_dtype, bias_dtype, transposed)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w, bias, *_, backend = inputs
    ctx.save_for_backward(output[1], x, w)
    ctx.dtypes = needed_dtypes(x, w, bias)
    ctx.transposed, ctx.backend = is_transposed(w), backend


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(grad, *ctx.saved_tensors, *ctx.dtypes, ctx.transposed, ctx.backend)
    return (*only_needed(gradients, ctx.dtypes), None, None, None)


_forward.register_autograd(_differentiate, setup_context=_save)
