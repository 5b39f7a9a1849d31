"""A reduce-scatter that averages, followed by an RMSNorm.

Each of W ranks holds `rs_input_1d`, (W * R * H,), and the same `gamma`, (H,). Let x be the r-th of W equal
slices of the inputs' mean over ranks, as (R, H). Rank r returns `x / sqrt(mean(x * x) + eps) * gamma`,
of that shape, where the mean is each row's. The norm is computed in float32, and all tensors are bfloat16.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(rs_input_1d: Tensor, gamma: Tensor, eps: float) -> Tensor:
    ranks = dist.get_world_size()
    total = rs_input_1d.new_empty(len(rs_input_1d) // ranks)
    dist.reduce_scatter_tensor(total, rs_input_1d)
    x = total.view(-1, len(gamma)).to(torch.promote_types(total.dtype, torch.float32)) / ranks
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma).to(total.dtype)


def inputs(draw: Draw) -> tuple[Tensor, Tensor, float]:
    rows, width = draw.pick(tiny=(12, 1064), realistic=(1024, 4096))
    # Small enough for the epsilon to matter. Otherwise the norm would hide a sum in place of the mean.
    x = draw.normal(draw.ranks * rows, width) * draw.normal(draw.ranks * rows, 1, scale=0.005)
    return x.flatten(), draw.normal(width, shared=True), 1e-5
