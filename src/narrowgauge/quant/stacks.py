"""Any tensor as a stack of matrices, which is what the casts read."""

import math

import torch


def as_stack(x: torch.Tensor, *, by_rows: bool) -> torch.Tensor:
    """With `by_rows` no row depends on another, so short matrices may merge into one that fills the tiles."""
    if x.dim() == 1 or (by_rows and x.is_contiguous()):
        return x.view(1, math.prod(x.shape[:-1]), x.shape[-1])
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def stacking(x: torch.Tensor) -> tuple[int, int]:
    """How many matrices there are, and their stride. A lone one's follows the token count, so we say 0."""
    matrices = x.shape[0] if x.dim() == 3 else 1
    return matrices, x.stride(0) if matrices > 1 else 0


def is_column_major(x: torch.Tensor) -> bool:
    return x.stride(-1) != 1 and x.stride(-2) == 1


def has_aligned_rows(x: torch.Tensor) -> bool:
    """Whether the Gluon casts can read x: 16 bytes at a time, and with 32-bit offsets inside a tile."""
    row_stride, column_stride = x.stride()[-2:]
    # The compiler only learns of multiples of 16.
    aligned = (x.data_ptr() | x.shape[-1] | row_stride | stacking(x)[1]) % 16 == 0
    return aligned and column_stride == 1 and row_stride < 2**24
