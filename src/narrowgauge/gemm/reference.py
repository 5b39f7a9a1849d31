"""The grouped GEMM in plain PyTorch, one group at a time."""

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.problem import Gemm


def gemm(problem: Gemm) -> None:
    a, b, blocks, out, (bias, bias_scale, row_scale, group_scale) = problem
    left, right = _values(a), _values(b)
    if problem.is_k_grouped:
        spans = blocks.block_slices() if a.is_blockwise else blocks.row_slices()
        left, right = (left[0], right[0]) if a.is_blockwise else (left, right)
        for group, span in enumerate(spans):
            acc = _matmul(left[:, span].flatten(1), right[:, span].flatten(1).T)
            out[group] = acc if group_scale is None else acc * group_scale[group]
        return
    left, right = (left[0].flatten(1), right.flatten(2)) if a.is_blockwise else (left, right)
    out.zero_()
    for group, rows in enumerate(blocks.row_slices()):
        acc = _matmul(left[rows], right[group].T)
        if row_scale is not None:
            acc *= row_scale[rows, None]
        if group_scale is not None:
            acc *= group_scale[group]
        if bias is not None:
            acc += bias[group] if bias_scale is None else bias[group] * bias_scale[rows, None]
        out[rows] = acc


def sum_groups(x: Tensor, blocks: RowBlocks, out: Tensor, of_blocks: bool) -> None:
    for group, span in enumerate(blocks.block_slices() if of_blocks else blocks.row_slices()):
        out[group] = x[span].float().sum(0)


def _values(operand: Operand) -> Tensor:
    """A blockwise one's are float32, and (matrices, rows, K-blocks, 128)."""
    if not operand.is_blockwise:
        return operand.values
    scale = operand.scale.repeat_interleave(operand.height, 2)[:, :, : operand.data.shape[2], None]
    return (operand.data.float() * scale).permute(1, 2, 0, 3)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
