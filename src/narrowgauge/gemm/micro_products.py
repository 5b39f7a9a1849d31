"""Products of microscaled operands: torch's on Blackwell, and elsewhere exactly, by way of bfloat16."""

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import blackwell
from narrowgauge.gemm.products import Factors, products
from narrowgauge.quant.micro.cast import decode_micro


def mm(
    a: Operand,
    a_offs: Tensor | None,
    b: Operand,
    blocks: RowBlocks,
    bias: Tensor | None,
    out: Tensor,
    backend: str,
    *,
    same_groups: bool = True,
) -> None:
    """`out[rows of g] = a[rows of g] @ b[g].T + bias[g]`. `a_offs` are the groups that `a` was cast in."""
    if same_groups and bias is None and blackwell.takes(a, b, blocks.groups, out, backend):
        blackwell.mm(a, b, blocks.ends(), out)
        return
    row_scales = None if a.decode_scale is None else out.new_empty(blocks.rows, dtype=torch.float32)
    x = decode_micro(a, (blocks.rows, a.length), -1, a_offs, backend, row_scales)
    w = decode_micro(b, (blocks.groups, out.shape[1], b.length), -1, None, backend)
    products(backend).bf16_mm(x, w.mT, blocks, bias, out, Factors(row_scales, b.decode_scale))


def weight_grad(a: Operand, b: Operand, ends: Tensor, blocks: RowBlocks, out: Tensor, backend: str) -> None:
    """`out[g] = a[g] @ b[g].T`, for MX operands that were cast along the rows of these groups."""
    if blocks.rows and blackwell.takes(a, b, blocks.groups, out, backend):
        blackwell.weight_grad(a, b, ends, blocks.rows, out)
        return
    left, right = (decode_micro(cast, (blocks.rows, len(cast.data)), -2, ends, backend) for cast in (a, b))
    products(backend).bf16_weight_grad(left, right, blocks, out)
