"""A row-parallel linear layer whose output is sharded by rows.

Each of W ranks holds `A_local`, (M, K), and `B_local`, (K, N). Rank r returns the r-th of W equal blocks of
rows of the sum over ranks of `A_local @ B_local`: (M / W, N). All are bfloat16, and each rank's product may
be rounded to that before it is sent.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(A_local: Tensor, B_local: Tensor) -> Tensor:
    out = A_local.new_empty(len(A_local) // dist.get_world_size(), B_local.shape[1])
    dist.reduce_scatter_tensor(out, A_local @ B_local)
    return out


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, depth, columns = draw.pick(tiny=(72, 200, 264), realistic=(1024, 2048, 4096))
    return draw.normal(draw.ranks * rows, depth), draw.normal(depth, columns, scale=depth**-0.5)
