"""Each of W ranks holds a bfloat16 tensor of shape (M, N). Rank `dst` returns them stacked, (W, M, N).

Every other rank returns its own tensor, or a copy of it, and need not receive anything.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0}, passed_through=(0,))


def reference(tensor: Tensor, dst: int = 0) -> Tensor:
    if dist.get_rank() != dst:
        dist.gather(tensor, None, dst)
        return tensor
    out = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.gather(tensor, list(out), dst)
    return out


def inputs(draw: Draw) -> tuple[Tensor, int]:
    return draw.normal(*draw.pick(tiny=(264, 40), realistic=(2048, 4096))), draw.ranks // 2
