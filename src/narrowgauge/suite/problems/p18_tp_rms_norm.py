"""An RMSNorm over a hidden dimension that is sharded.

Each of W ranks holds `local_hidden_states` x, (..., D / W), and `local_weight`, (D / W,), both bfloat16. For
each row, v is the mean of the squares of all D elements, on all ranks, in float32. Each rank returns
`local_weight * bfloat16(x / sqrt(v + variance_epsilon))`, in x's shape. Only a sum for each row need be sent.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(local_hidden_states: Tensor, local_weight: Tensor, variance_epsilon: float) -> Tensor:
    x = local_hidden_states.to(torch.promote_types(local_hidden_states.dtype, torch.float32))
    squares = x.square().sum(-1, keepdim=True)
    dist.all_reduce(squares)
    variance = squares / (x.shape[-1] * dist.get_world_size())
    return local_weight * (x * (variance + variance_epsilon).rsqrt()).to(local_hidden_states.dtype)


def inputs(draw: Draw) -> tuple[Tensor, Tensor, float]:
    rows, width = draw.pick(tiny=(24, 1064), realistic=(8192, 2048))
    # Rows differ in size, by rank too, and some are small enough for the epsilon to matter.
    sizes = draw.normal(rows, 1, scale=0.005).abs()
    return draw.normal(rows, width) * sizes, draw.normal(width), 1e-5
