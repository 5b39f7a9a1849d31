"""Each rank holds a bfloat16 tensor of shape (M, N). Every rank returns a copy of the one on rank `src`."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0})


def reference(tensor: Tensor, src: int = 0) -> Tensor:
    out = tensor.clone() if dist.get_rank() == src else torch.empty_like(tensor)
    dist.broadcast(out, src)
    return out


def inputs(draw: Draw) -> tuple[Tensor, int]:
    return draw.normal(*draw.pick(tiny=(264, 40), realistic=(4096, 4096))), draw.ranks - 1
