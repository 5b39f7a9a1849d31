"""The custom ops behind `scaled_grouped_mm`, one for each family of formats."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.formats import E4M3, FORMATS
from narrowgauge.core.groups import plan_blocks
from narrowgauge.core.operand import Operand, as_blockwise
from narrowgauge.core.quantized import Quantized, as_operand, plain_scale
from narrowgauge.core.tracing import is_observed
from narrowgauge.gemm import micro_products
from narrowgauge.gemm.products import products


def grouped_mm(qx: Quantized, qw: Quantized, offs: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    if FORMATS[qx.format].is_micro:
        x, w = as_operand(qx), as_operand(qw)
        multiply = _micro_op if is_observed(*x[:3], *w[:3], qx.offs, offs) else _micro_mm
        return multiply(*x, *w, qx.offs, qx.offs is offs, offs, out_dtype, backend)
    return _blockwise_op(
        qx.data.view(torch.uint8),
        (plain_scale(qx) if qx.dim == -1 else plain_scale(qx).mT).detach(),
        FORMATS[qx.format].height,
        qw.data.view(torch.uint8).mT,
        (plain_scale(qw) if qw.dim == -2 else plain_scale(qw).mT).detach(),
        FORMATS[qw.format].height,
        offs,
        out_dtype,
        backend,
    )


@torch.library.custom_op("narrowgauge::scaled_grouped_mm", mutates_args=())
def _blockwise_op(
    x: Tensor,
    x_scale: Tensor,
    x_height: int,
    w: Tensor,
    w_scale: Tensor,
    w_height: int,
    offs: Tensor,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """x is (M, K) and w is (G, N, K), as bytes; a height is the number of rows that share a scale."""
    rows = x.shape[0]
    if x_height > 1:
        # Groups start anywhere, so a tile of rows could meet two square blocks.
        x_scale = x_scale.repeat_interleave(x_height, 0)[:rows]
    out = x.new_empty((rows, w.shape[1]), dtype=out_dtype)
    a, b = as_blockwise(x.view(E4M3)[None], x_scale[None], 1), as_blockwise(w.view(E4M3), w_scale, w_height)
    products(backend).fp8_mm(a, b, plan_blocks(offs, rows, backend), None, out)
    return out


@_blockwise_op.register_fake
def _(x: Tensor, x_scale: Tensor, x_height: int, w: Tensor, *others: Any) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[1]), dtype=others[-2])


def _micro_mm(
    x: Tensor,
    x_scale: Tensor,
    x_decode_scale: Tensor | None,
    x_format: str,
    x_swizzled: bool,
    w: Tensor,
    w_scale: Tensor,
    w_decode_scale: Tensor | None,
    w_format: str,
    w_swizzled: bool,
    x_offs: Tensor | None,
    same_groups: bool,
    offs: Tensor,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    a = Operand(x, x_scale, x_decode_scale, x_format, x_swizzled)
    b = Operand(w, w_scale, w_decode_scale, w_format, w_swizzled)
    out = x.new_empty((x.shape[0], w.shape[1]), dtype=out_dtype)
    blocks = plan_blocks(offs, x.shape[0], backend)
    micro_products.mm(a, x_offs, b, blocks, None, out, backend, same_groups=same_groups)
    return out


_micro_op = torch.library.custom_op("narrowgauge::micro_grouped_mm", _micro_mm, mutates_args=())


@_micro_op.register_fake
def _(*arguments: Any) -> Tensor:
    x, w, out_dtype = arguments[0], arguments[5], arguments[-2]
    return x.new_empty((x.shape[0], w.shape[1]), dtype=out_dtype)
