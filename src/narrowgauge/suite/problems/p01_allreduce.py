"""Each rank holds a tensor of shape (M, N). Every rank returns the sum of all of them, in the same dtype."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def inputs(draw: Draw) -> tuple[Tensor]:
    return (draw.normal(*draw.pick(tiny=(264, 40), realistic=(4096, 4096))),)
