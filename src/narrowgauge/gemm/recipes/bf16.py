"""The "bf16" recipe: bfloat16 operands and float32 sums. `Recipe` describes each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.gemm.products import products

INPUT_DTYPE = torch.bfloat16


def empty_kept(x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> list[Tensor]:
    return []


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
    products(backend).bf16_mm(x, w, blocks, bias, out)


def backward(
    grad: Tensor,
    blocks: RowBlocks,
    kept: Sequence[Tensor],
    dx: Tensor | None,
    dw: Tensor | None,
    backend: str,
) -> None:
    x, w = kept
    grad = grad.bfloat16()
    if dx is not None:
        products(backend).bf16_mm(grad, w.mT, blocks, None, dx)
    if dw is not None:
        left, right, out = (x, grad, dw) if dw.is_contiguous() else (grad, x, dw.mT)
        products(backend).bf16_weight_grad(left, right, blocks, out)
