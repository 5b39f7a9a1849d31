"""A product with a gathered operand, taken as the transpose of `B.T @ A.T`.

Each of W ranks holds `A_local`, (M, K / W), and a `B` of its own, (K, N). A is all ranks' `A_local`, joined
along dimension 1 in rank order. Each rank returns `A @ B`, (M, N), with any strides. All are bfloat16.

The result is that of problem 12. Here the reference gathers the shards' transposes, which join as they come.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import joined


def reference(A_local: Tensor, B: Tensor) -> Tensor:
    return (B.T @ joined(A_local.T, 0)).T


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, share, columns = draw.pick(tiny=(136, 104, 264), realistic=(4096, 1024, 2048))
    depth = draw.ranks * share
    return draw.normal(rows, share), draw.normal(depth, columns, scale=depth**-0.5)
