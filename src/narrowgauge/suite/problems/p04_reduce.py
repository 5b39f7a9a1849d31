"""Each rank holds a bfloat16 tensor of shape (M, N). Rank `dst` returns their sum, in the same dtype.

Every other rank returns its own tensor, or a copy of it, and need not receive the sum.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

RULES = Rules(passed_through=(0,))


def reference(tensor: Tensor, dst: int = 0) -> Tensor:
    total = tensor.clone()
    dist.reduce(total, dst)
    # A back end may leave partial sums on the other ranks.
    return total if dist.get_rank() == dst else tensor


def inputs(draw: Draw) -> tuple[Tensor, int]:
    return draw.normal(*draw.pick(tiny=(264, 40), realistic=(4096, 4096))), draw.ranks // 2
