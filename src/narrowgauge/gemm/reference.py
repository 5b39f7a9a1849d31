"""The grouped GEMM in plain PyTorch, one group at a time."""

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.micro_values import e4m3_values
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.problem import Gemm


def gemm(problem: Gemm) -> None:
    a, b, blocks, out, (bias, bias_scale, row_scale, group_scale, low_rank) = problem
    left = values(a)
    if problem.is_k_grouped:
        spans, right = blocks.block_slices() if a.is_blockwise else blocks.row_slices(), values(b)
        step = BLOCK if a.is_blockwise else 1
        for group, span in enumerate(spans):
            k = slice(span.start * step, span.stop * step)
            acc = matmul(left[:, k], right[:, k].T)
            out[group] = acc if group_scale is None else acc * group_scale[group]
        return
    out.zero_()
    for group, rows in enumerate(blocks.row_slices()):
        if rows.start == rows.stop:
            continue
        acc = matmul(left[rows], (values(b, group) if b.is_blockwise else b.values[group]).T)
        if row_scale is not None:
            acc *= row_scale[rows, None]
        if group_scale is not None:
            acc *= group_scale[group]
        if bias is not None:
            acc += bias[group] if bias_scale is None else bias[group] * bias_scale[rows, None]
        if low_rank is not None:
            acc += matmul(low_rank.left[rows], low_rank.right[group].T)
        out[rows] = acc


def sum_groups(x: Tensor, blocks: RowBlocks, out: Tensor, of_blocks: bool) -> None:
    for group, span in enumerate(blocks.block_slices() if of_blocks else blocks.row_slices()):
        out[group] = x[span].float().sum(0)


def values(operand: Operand, matrix: int = 0) -> Tensor:
    """Of a blockwise operand, one matrix in float32, with K padded to whole blocks."""
    if not operand.is_blockwise:
        return operand.values
    data, scale = operand.data[:, matrix].transpose(0, 1), operand.scale[:, matrix].T
    scale = scale.repeat_interleave(operand.height, 0)[: data.shape[0], :, None]
    return (e4m3_values(data) * scale).flatten(1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
