"""An MLP whose input is sharded by columns, and whose output is sharded by rows.

Each of W ranks holds `x_local`, (M, H / W), and weights of its own: `W1`, (H, F), and `W2`, (F, H). x is all
ranks' `x_local`, joined along dimension 1 in rank order. Rank r returns the r-th of W equal blocks of rows of
`silu(x @ W1) @ W2`, with its own weights: (M / W, H). It needs only those rows of x. All are bfloat16.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import swapped


def reference(x_local: Tensor, W1: Tensor, W2: Tensor) -> Tensor:
    rows = swapped(x_local.unflatten(0, (dist.get_world_size(), -1))).transpose(0, 1).flatten(1)
    return torch.nn.functional.silu(rows @ W1) @ W2


def inputs(draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    rows, share, inner = draw.pick(tiny=(72, 72, 136), realistic=(1024, 1024, 4096))
    hidden = draw.ranks * share
    return (
        draw.normal(draw.ranks * rows, share),
        draw.normal(hidden, inner, scale=hidden**-0.5),
        draw.normal(inner, hidden, scale=inner**-0.5),
    )
