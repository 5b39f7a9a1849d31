"""LoRA's thin grouped GEMMs, in bfloat16. Neither B A nor a weight's gradient is ever formed.

    forward                         backward
    u  = s x A.T    shrink          du = s dy B     shrink          dB = dy.T u     factor_gradient
    y += u B.T      fprop's         dx += du A      dgrad's         dA = du.T x     factor_gradient

The wide side of each is an operand that the base GEMMs read too, which may come in parts along its width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.formats import round_up
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.problem import LowRank

# TMA needs rows of whole 16 bytes.
_RANK_MULTIPLE = 8


class DenseFactors(NamedTuple):
    """An adapter of a layer with one matrix, in any dtype and layout."""

    a: Tensor  # (r, K)
    b: Tensor  # (N, r)
    scale: float


class Adapter(NamedTuple):
    """What forward leaves for backward: dense bfloat16, with zeros after the rank. All None without one."""

    a: Tensor | None = None  # (groups, K, r)
    b: Tensor | None = None  # (groups, N, r)
    u: Tensor | None = None  # (M, r)

    @property
    def term(self) -> LowRank | None:
        """For fprop's epilogue."""
        return None if self.u is None or self.b is None else LowRank(self.u, self.b)


NO_ADAPTER = Adapter()


def forward(
    x: Operand, a: Tensor | None, b: Tensor | None, scale: float, blocks: RowBlocks, backend: str
) -> Adapter:
    """A is (groups, r, K) and B is (groups, N, r), in any dtype and layout."""
    if a is None or b is None:
        return NO_ADAPTER
    a = _pack(a.mT)
    return Adapter(a, _pack(b), _shrink([x], a, scale, blocks, backend))


def backward(
    dy: Sequence[Operand], adapter: Adapter, scale: float, db: Tensor | None, blocks: RowBlocks, backend: str
) -> LowRank | None:
    """Fills B's gradient. Returns the term for dgrad's epilogue, whose left factor is du."""
    if adapter.a is None or adapter.b is None or adapter.u is None:
        return None
    if db is not None:
        for part, out in zip(dy, db.tensor_split(len(dy), dim=1), strict=True):
            factor_gradient(part, adapter.u, out, blocks, backend)
    return LowRank(_shrink(dy, adapter.b, scale, blocks, backend), adapter.a)


def factor_gradient(
    wide: Operand, thin: Tensor, out: Tensor, blocks: RowBlocks, backend: str, gather: Tensor | None = None
) -> None:
    """`out[g] = wide[rows of g].T @ thin[rows of g]`. With `gather`, the rows are `wide[gather]`."""
    implementation(__name__, backend).factor_gradient(wide, thin, out, blocks, gather)


def dense_gradient(wide: Tensor, thin: Tensor, out: Tensor, backend: str) -> None:
    """`factor_gradient` for one group that has all the rows: `out = wide.T @ thin`."""
    implementation(__name__, backend).dense_gradient(wide, thin, out)


def _pack(factor: Tensor) -> Tensor:
    groups, width, rank = factor.shape
    padded = round_up(max(rank, 1), _RANK_MULTIPLE)
    if padded == rank:
        return factor.new_empty((groups, width, rank), dtype=torch.bfloat16).copy_(factor)
    packed = factor.new_zeros((groups, width, padded), dtype=torch.bfloat16)
    packed[:, :, :rank].copy_(factor)
    return packed


def _shrink(wide: Sequence[Operand], factor: Tensor, scale: float, blocks: RowBlocks, backend: str) -> Tensor:
    """`scale * wide[rows of g] @ factor[g]`. Rows without a group are left unwritten."""
    out = factor.new_empty((blocks.rows, factor.shape[2]))
    for index, (part, own) in enumerate(zip(wide, factor.tensor_split(len(wide), dim=1), strict=True)):
        implementation(__name__, backend).shrink(part, own, scale, out, blocks, adds=index > 0)
    return out
