"""A column-parallel linear layer. Each of W ranks holds an `A` of its own, (M, K), and a `B`, (K, N).

Every rank returns all ranks' `A @ B`, joined along dimension 1 in rank order: (M, W * N). All are bfloat16.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import joined


def reference(A: Tensor, B: Tensor) -> Tensor:
    return joined(A @ B, 1)


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, depth, columns = draw.pick(tiny=(136, 200, 264), realistic=(4096, 4096, 1024))
    return draw.normal(rows, depth), draw.normal(depth, columns, scale=depth**-0.5)
