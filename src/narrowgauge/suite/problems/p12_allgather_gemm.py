"""A product whose left operand is sharded along the dimension that is summed over.

Each of W ranks holds `A_local`, (M, K / W), and a `B` of its own, (K, N). A is all ranks' `A_local`, joined
along dimension 1 in rank order. Each rank returns `A @ B`, (M, N). All are bfloat16.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import joined


def reference(A_local: Tensor, B: Tensor) -> Tensor:
    return joined(A_local, 1) @ B


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, share, columns = draw.pick(tiny=(136, 104, 264), realistic=(4096, 1024, 2048))
    depth = draw.ranks * share
    return draw.normal(rows, share), draw.normal(depth, columns, scale=depth**-0.5)
