"""The "mxfp8" recipe without folding: every operand in MXFP8, cast along the dimension that is summed.

Each tensor is read once. Kept are x cast along its tokens and w along its outputs. `Recipe` describes each
function.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, empty_micro
from narrowgauge.gemm import micro_products
from narrowgauge.quant.micro.cast import Job, cast_micro

INPUT_DTYPE = None
_FORMAT, _RULE = "mxfp8", "rceil"


def empty_kept(x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> list[Tensor]:
    # What is not to be kept has no lines.
    x_kept = empty_micro(x, (blocks.rows, x.shape[1] if keep_x else 0), _FORMAT, -2, blocks.groups, True)
    w_kept = empty_micro(w, (w.shape[0], w.shape[1] if keep_w else 0, w.shape[2]), _FORMAT, -1, None, True)
    return [*x_kept[:2], *w_kept[:2]]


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
    ends = blocks.ends()
    x_kept, w_kept = (cast if cast.data.shape[-2] else None for cast in _as_casts(kept))
    w_cast = empty_micro(w, w.shape, _FORMAT, -2, None, True)
    cast_micro(Job(w, w_kept, w_cast, _RULE, dtype), backend)
    x_cast = empty_micro(x, x.shape, _FORMAT, -1, blocks.groups, True)
    cast_micro(Job(x, x_cast, x_kept, _RULE, dtype, ends), backend)
    micro_products.mm(x_cast, ends, w_cast, blocks, bias, out, backend)


def backward(
    grad: Tensor,
    blocks: RowBlocks,
    kept: Sequence[Tensor],
    dx: Tensor | None,
    dw: Tensor | None,
    backend: str,
) -> None:
    ends, (x_kept, w_kept) = blocks.ends(), _as_casts(kept)
    by_token = None if dx is None else empty_micro(grad, grad.shape, _FORMAT, -1, blocks.groups, True)
    by_channel = None if dw is None else empty_micro(grad, grad.shape, _FORMAT, -2, blocks.groups, True)
    cast_micro(Job(grad, by_token, by_channel, _RULE, grad.dtype, ends), backend)
    if by_token is not None and dx is not None:
        micro_products.mm(by_token, ends, w_kept, blocks, None, dx, backend)
    if by_channel is not None and dw is not None:
        left, right, out = (x_kept, by_channel, dw) if dw.is_contiguous() else (by_channel, x_kept, dw.mT)
        micro_products.weight_grad(left, right, ends, blocks, out, backend)


def _as_casts(kept: Sequence[Tensor]) -> list[Operand]:
    return [Operand(kept[i], kept[i + 1], None, _FORMAT, True) for i in (0, 2)]
