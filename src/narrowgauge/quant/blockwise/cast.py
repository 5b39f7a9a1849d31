"""The cast behind `quantize` and the training recipes, on any back end."""

import torch

from narrowgauge.core.backend import implementation
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.stacks import is_column_major


def cast_fp8(
    x: torch.Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    *,
    backend: str,
    blocks: RowBlocks | None = None,
    rule: str = "torchao",
    via: torch.dtype | None = None,
    gather: torch.Tensor | None = None,
    routed: RowBlocks | None = None,
) -> None:
    """Read a matrix, or a stack of them, once, and cast it into `rowwise` and its transpose into `colwise`.

    With `blocks`, x is one matrix, `colwise` has one K-block for each row block, and the tail counts
    as zeros. `via` is a dtype to round to first, which stands in for autocast's copy. With `gather`, which
    needs `blocks`, what is cast is `x[gather]`. With `routed`, the matrices of groups without rows may be
    left unwritten.

    Besides the public rules there is "mxfp8": MXFP8's scales, folded into the largest one of each block.
    There a NaN or inf becomes a NaN element and leaves the scale alone, so it spreads no further in a GEMM
    than it would in MXFP8.
    """
    if blocks is None and is_column_major(x):
        x, rowwise, colwise = x.mT, colwise, rowwise
    implementation("narrowgauge.quant.blockwise", backend).cast_fp8(
        x, rowwise, colwise, blocks, rule, via or x.dtype, gather, routed
    )


def recast_fp8(rowwise: Operand, colwise: Operand, blocks: RowBlocks, rule: str, backend: str) -> None:
    """`cast_fp8`'s `colwise` of a matrix that is already cast rowwise, and read as bfloat16.

    The K-blocks of empty row blocks may be left unwritten.
    """
    implementation("narrowgauge.quant.blockwise", backend).recast_fp8(rowwise, colwise, blocks, rule)
