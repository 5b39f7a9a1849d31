"""LoRA's thin GEMMs in plain PyTorch, one group at a time."""

from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.reference import matmul, values


def shrink(wide: Operand, factor: Tensor, scale: float, out: Tensor, blocks: RowBlocks, adds: bool) -> None:
    x = values(wide)[:, : factor.shape[1]]
    if not adds:
        out.zero_()
    for group, rows in enumerate(blocks.row_slices()):
        out[rows] = scale * matmul(x[rows], factor[group]) + out[rows]


def factor_gradient(
    wide: Operand, thin: Tensor, out: Tensor, blocks: RowBlocks, gather: Tensor | None
) -> None:
    x = values(wide)[:, : out.shape[1]]
    for group, rows in enumerate(blocks.row_slices()):
        own = x[rows] if gather is None else x[gather[rows]].to(thin.dtype)
        out[group] = matmul(own.T, thin[rows, : out.shape[2]])


def dense_gradient(wide: Tensor, thin: Tensor, out: Tensor) -> None:
    out.copy_(matmul(wide.T, thin[:, : out.shape[1]]))
