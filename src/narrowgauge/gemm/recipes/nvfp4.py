"""The "nvfp4" recipe: NVFP4 operands forward, with a tensor-wide scale for each group and each matrix.

Gradients pass straight through the rounding: the incoming one, in bfloat16, meets the same NVFP4 values
that the forward product saw, and only those are kept. `Recipe` describes each function.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, empty_micro
from narrowgauge.gemm import micro_products
from narrowgauge.gemm.products import Factors, products
from narrowgauge.quant.micro.cast import Job, cast_micro, decode_micro

INPUT_DTYPE = None
_FORMAT, _RULE = "nvfp4", "mslk"


def empty_kept(x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> list[Tensor]:
    # What is not to be kept is three empty tensors.
    casts = (_empty_x(x, blocks) if keep_x else None, _empty_w(w) if keep_w else None)
    return [
        x.new_empty(0, dtype=torch.uint8) if part is None else part
        for cast in casts
        for part in (cast[:3] if cast else (None,) * 3)
    ]


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    blocks: RowBlocks,
    dtype: torch.dtype,
    out: Tensor,
    kept: Sequence[Tensor],
    backend: str,
) -> None:
    ends, (x_cast, w_cast) = blocks.ends(), _as_casts(kept)
    x_cast = x_cast if x_cast.data.dim() > 1 else _empty_x(x, blocks)
    w_cast = w_cast if w_cast.data.dim() > 1 else _empty_w(w)
    cast_micro(Job(w, None, w_cast, _RULE, dtype), backend)
    cast_micro(Job(x, x_cast, None, _RULE, dtype, ends), backend)
    micro_products.mm(x_cast, ends, w_cast, blocks, bias, out, backend)


def backward(
    grad: Tensor,
    blocks: RowBlocks,
    kept: Sequence[Tensor],
    dx: Tensor | None,
    dw: Tensor | None,
    backend: str,
) -> None:
    grad, (x_cast, w_cast) = grad.bfloat16(), _as_casts(kept)
    if dx is not None:
        w = decode_micro(w_cast, (blocks.groups, grad.shape[1], dx.shape[1]), -1, None, backend)
        products(backend).bf16_mm(grad, w, blocks, None, dx, Factors(groups=w_cast.decode_scale))
        del w
    if dw is not None:
        x = decode_micro(x_cast, (blocks.rows, dw.shape[1]), -1, blocks.ends(), backend)
        left, right, out = (x, grad, dw) if dw.is_contiguous() else (grad, x, dw.mT)
        products(backend).bf16_weight_grad(left, right, blocks, out, Factors(groups=x_cast.decode_scale))


def _empty_x(x: Tensor, blocks: RowBlocks) -> Operand:
    return empty_micro(x, x.shape, _FORMAT, -1, blocks.groups, True)


def _empty_w(w: Tensor) -> Operand:
    return empty_micro(w, w.shape, _FORMAT, -2, None, True)


def _as_casts(kept: Sequence[Tensor]) -> list[Operand]:
    return [Operand(kept[i], kept[i + 1], kept[i + 2], _FORMAT, True) for i in (0, 3)]
