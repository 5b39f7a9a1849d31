"""The "fp8" recipe: all three products on FP8 tensor cores, with each tensor read once.

| product  | left operand      | right operand |
|----------|-------------------|---------------|
| output   | x, 1x128          | w, 128x128    |
| x's grad | grad, 1x128       | w.T, 128x128  |
| w's grad | grad.T, 1x128     | x.T, 128x128  |

Square blocks on x.T make the weight gradient the same kernel as the other two. Only the right operands of
the two backward products are kept.
"""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, E4M3
from narrowgauge.core.groups import RowBlocks, empty_blocks, plan_blocks
from narrowgauge.core.panels import Panels, empty_panels
from narrowgauge.gemm.gradients import empty_gradients, is_transposed, needed_dtypes, only_needed
from narrowgauge.gemm.products import products
from narrowgauge.quant.cast import cast_fp8

# The output, the table of row blocks, then the elements and scales of x.T and of w.T.
_Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def grouped_mm(
    x: Tensor,
    w: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    training = torch.is_grad_enabled()
    keep_x, keep_w = training and w.requires_grad, training and x.requires_grad
    return _forward(x, w, bias, offs, dtype, out_dtype, keep_x, keep_w, backend)[0]


def _empty_kept(x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> tuple[Panels, Panels]:
    groups, inputs, outputs = w.shape
    return (
        empty_panels(x, 1, inputs, blocks.capacity * BLOCK if keep_x else 0, BLOCK),
        empty_panels(w, groups, inputs, outputs if keep_w else 0, BLOCK),
    )


def _pack(kept: Panels) -> tuple[Tensor, Tensor]:
    """As bytes, since torch's tooling takes any floating-point output for one that it can sum."""
    return kept.data.view(torch.uint8), kept.scale


def _unpack(data: Tensor, scale: Tensor) -> Panels:
    return Panels(data.view(E4M3), scale, BLOCK)


@torch.library.custom_op("narrowgauge::fp8_grouped_mm", mutates_args=())
def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    offs: Tensor,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    keep_x: bool,
    keep_w: bool,
    backend: str,
) -> _Results:
    rows, (groups, inputs, outputs) = x.shape[0], w.shape
    blocks = plan_blocks(offs, rows, backend)
    x_kept, w_kept = _empty_kept(x, w, blocks, keep_x, keep_w)
    w_cast = empty_panels(w, groups, outputs, inputs, BLOCK)
    cast_fp8(w.mT, w_cast, w_kept if keep_w else None, backend=backend, via=dtype)
    x_cast = empty_panels(x, 1, rows, inputs, 1)
    cast_fp8(x[None], x_cast, x_kept if keep_x else None, backend=backend, blocks=blocks, via=dtype)
    out = x.new_empty((rows, outputs), dtype=out_dtype)
    products(backend).fp8_mm(x_cast, w_cast, blocks, bias, out)
    return out, blocks.table, *_pack(x_kept), *_pack(w_kept)


@_forward.register_fake
def _(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    offs: Tensor,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    keep_x: bool,
    keep_w: bool,
    backend: str,
) -> _Results:
    blocks = empty_blocks(offs, x.shape[0])
    x_kept, w_kept = _empty_kept(x, w, blocks, keep_x, keep_w)
    out = x.new_empty((x.shape[0], w.shape[2]), dtype=out_dtype)
    return out, blocks.table, *_pack(x_kept), *_pack(w_kept)


@torch.library.custom_op("narrowgauge::fp8_grouped_mm_backward", mutates_args=())
def _backward(
    grad: Tensor,
    table: Tensor,
    x_data: Tensor,
    x_scale: Tensor,
    w_data: Tensor,
    w_scale: Tensor,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    transposed: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, outputs), (groups, _, inputs, _) = grad.shape, w_data.shape
    blocks = RowBlocks(table, rows, groups)
    by_token = None if x_dtype is None else empty_panels(grad, 1, rows, outputs, 1)
    by_channel = None if w_dtype is None else empty_panels(grad, 1, outputs, blocks.capacity * BLOCK, 1)
    if by_token is not None or by_channel is not None:
        cast_fp8(grad[None], by_token, by_channel, backend=backend, blocks=blocks)
    dx, dw, dbias = empty_gradients(grad, groups, inputs, x_dtype, w_dtype, bias_dtype, transposed)
    if by_token is not None:
        products(backend).fp8_mm(by_token, _unpack(w_data, w_scale), blocks, None, dx)
    if by_channel is not None:
        products(backend).fp8_weight_grad(by_channel, _unpack(x_data, x_scale), blocks, dw.mT)
    if bias_dtype is not None:
        products(backend).sum_groups(grad, blocks, dbias)
    return dx, dw, dbias


@_backward.register_fake
def _(
    grad: Tensor,
    table: Tensor,
    x_data: Tensor,
    x_scale: Tensor,
    w_data: Tensor,
    w_scale: Tensor,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    transposed: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    groups, _, inputs, _ = w_data.shape
    return empty_gradients(grad, groups, inputs, x_dtype, w_dtype, bias_dtype, transposed)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    x, w, bias, *_, backend = inputs
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd would fill a gradient of zeros for each kept tensor.
    ctx.set_materialize_grads(False)
    ctx.dtypes = needed_dtypes(x, w, bias)
    ctx.transposed, ctx.backend = is_transposed(w), backend


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    gradients = _backward(grad, *ctx.saved_tensors, *ctx.dtypes, ctx.transposed, ctx.backend)
    return (*only_needed(gradients, ctx.dtypes), *(None,) * 6)


_forward.register_autograd(_differentiate, setup_context=_save)
