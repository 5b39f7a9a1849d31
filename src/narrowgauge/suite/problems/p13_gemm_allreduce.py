"""A row-parallel linear layer. Each rank holds `A_local`, (M, K), and `B_local`, (K, N).

Every rank returns the sum over ranks of `A_local @ B_local`, (M, N). All are bfloat16, and each rank's
product may be rounded to that before it is sent.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(A_local: Tensor, B_local: Tensor) -> Tensor:
    total = A_local @ B_local
    dist.all_reduce(total)
    return total


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, depth, columns = draw.pick(tiny=(144, 200, 264), realistic=(4096, 2048, 4096))
    return draw.normal(rows, depth), draw.normal(depth, columns, scale=depth**-0.5)
