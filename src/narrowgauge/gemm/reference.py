"""The products in plain PyTorch, one group at a time. `Products` describes each function."""

import torch

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.products import NO_FACTORS, Factors


def fp8_mm(a: Operand, b: Operand, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    bf16_mm(_decode(a)[0].flatten(1), _decode(b).flatten(2).mT, blocks, bias, out)


def fp8_weight_grad(a: Operand, b: Operand, blocks: RowBlocks, out: torch.Tensor) -> None:
    left, right = _decode(a)[0], _decode(b)[0]
    for group, panels in enumerate(blocks.block_slices()):
        out[group] = _matmul(left[:, panels].flatten(1), right[:, panels].flatten(1).T)


def bf16_mm(
    x: torch.Tensor,
    w: torch.Tensor,
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    factors: Factors = NO_FACTORS,
) -> None:
    out.zero_()
    for group, rows in enumerate(blocks.row_slices()):
        product = _matmul(x[rows], w[group])
        if factors.rows is not None:
            product *= factors.rows[rows, None]
        if factors.groups is not None:
            product *= factors.groups[group]
        out[rows] = product if bias is None else product + bias[group]


def bf16_weight_grad(
    a: torch.Tensor, b: torch.Tensor, blocks: RowBlocks, out: torch.Tensor, factors: Factors = NO_FACTORS
) -> None:
    for group, rows in enumerate(blocks.row_slices()):
        product = _matmul(a[rows].T, b[rows])
        out[group] = product if factors.groups is None else product * factors.groups[group]


def sum_groups(x: torch.Tensor, blocks: RowBlocks, out: torch.Tensor) -> None:
    for group, rows in enumerate(blocks.row_slices()):
        out[group] = x[rows].float().sum(0)


def _decode(operand: Operand) -> torch.Tensor:
    """float32 values, shaped (matrices, rows, panels, 128)."""
    scale = operand.scale.repeat_interleave(operand.height, 2)[:, :, : operand.data.shape[2], None]
    return (operand.data.float() * scale).permute(1, 2, 0, 3)


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
