"""The products that recipes are made of, and the back end that supplies them."""

from typing import NamedTuple, Protocol, cast

import torch

from narrowgauge.core.backend import implementation
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand


class Factors(NamedTuple):
    """Dense float32 multipliers for the finished sums, before any bias: for each row, and for each group."""

    rows: torch.Tensor | None = None
    groups: torch.Tensor | None = None


NO_FACTORS = Factors()


class Products(Protocol):
    """Each function writes every element of `out`, which is dense, and sums in float32."""

    def fp8_mm(
        self, a: Operand, b: Operand, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """`out[rows of g] = a[rows of g] @ b[g].T + bias[g]`, and zeros in the tail."""

    def fp8_weight_grad(self, a: Operand, b: Operand, blocks: RowBlocks, out: torch.Tensor) -> None:
        """`out[g] = a[panels of g] @ b[panels of g].T`. The matrices of `out` may be column-major."""

    def bf16_mm(
        self,
        x: torch.Tensor,
        w: torch.Tensor,
        blocks: RowBlocks,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        factors: Factors = NO_FACTORS,
    ) -> None:
        """`out[rows of g] = x[rows of g] @ w[g] + bias[g]`, and zeros in the tail."""

    def bf16_weight_grad(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        blocks: RowBlocks,
        out: torch.Tensor,
        factors: Factors = NO_FACTORS,
    ) -> None:
        """`out[g] = a[rows of g].T @ b[rows of g]`. It takes no factors for rows."""

    def sum_groups(self, x: torch.Tensor, blocks: RowBlocks, out: torch.Tensor) -> None:
        """`out[g] = x[rows of g].sum(0)`."""


def products(backend: str) -> Products:
    return cast(Products, implementation("narrowgauge.gemm", backend))
