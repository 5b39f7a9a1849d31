""" "fp8" and folded "mxfp8": all three products on FP8 tensor cores, with each tensor read once.

| product  | left operand  | right operand |
|----------|---------------|---------------|
| output   | x, 1x128      | w, 128x128    |
| x's grad | grad, 1x128   | w.T, 128x128  |
| w's grad | grad.T, 1x128 | x.T, 128x128  |

Square blocks on x.T make the weight gradient the same kernel as the other two. Only the right operands of
the two backward products are kept. `Recipe` describes each function.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, as_tensors, empty_blockwise, squares
from narrowgauge.gemm.products import products
from narrowgauge.quant.blockwise.cast import cast_fp8


@dataclass(frozen=True)
class Fp8Recipe:
    rule: str
    INPUT_DTYPE = None

    def empty_kept(self, x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> list[Tensor]:
        groups, inputs, outputs = w.shape
        x_kept = empty_blockwise(x, 1, inputs, blocks.capacity * BLOCK if keep_x else 0, BLOCK)
        w_kept = empty_blockwise(w, groups, inputs, outputs if keep_w else 0, BLOCK)
        return [*as_tensors(x_kept), *as_tensors(w_kept)]

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        blocks: RowBlocks,
        dtype: torch.dtype,
        out: Tensor,
        kept: Sequence[Tensor],
        backend: str,
    ) -> None:
        groups, inputs, outputs = w.shape
        w_cast = empty_blockwise(w, groups, outputs, inputs, BLOCK)
        cast_fp8(w, _target(*kept[2:]), w_cast, backend=backend, rule=self.rule, via=dtype)
        x_cast = empty_blockwise(x, 1, blocks.rows, inputs, 1)
        cast_fp8(x, x_cast, _target(*kept[:2]), backend=backend, rule=self.rule, blocks=blocks, via=dtype)
        products(backend).fp8_mm(x_cast, w_cast, blocks, bias, out)

    def backward(
        self,
        grad: Tensor,
        blocks: RowBlocks,
        kept: Sequence[Tensor],
        dx: Tensor | None,
        dw: Tensor | None,
        backend: str,
    ) -> None:
        rows, outputs = grad.shape
        by_token = None if dx is None else empty_blockwise(grad, 1, rows, outputs, 1)
        by_channel = None if dw is None else empty_blockwise(grad, 1, outputs, blocks.capacity * BLOCK, 1)
        cast_fp8(grad, by_token, by_channel, backend=backend, rule=self.rule, blocks=blocks)
        if by_token is not None and dx is not None:
            products(backend).fp8_mm(by_token, squares(*kept[2:]), blocks, None, dx)
        if by_channel is not None and dw is not None:
            products(backend).fp8_weight_grad(by_channel, squares(*kept[:2]), blocks, dw.mT)


def _target(data: Tensor, scale: Tensor) -> Operand | None:
    """What is not to be kept has no panels."""
    return squares(data, scale) if data.shape[0] else None
