"""Rank `src` of W holds a bfloat16 tensor of shape (W, M, N). Rank r returns a copy of its slice r, (M, N).

The other ranks pass an (M, N) tensor that only gives the shape and dtype. Each needs only its own slice.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0})


def reference(tensor: Tensor, src: int = 0) -> Tensor:
    is_source = dist.get_rank() == src
    out = torch.empty_like(tensor[0] if is_source else tensor)
    dist.scatter(out, list(tensor) if is_source else None, src)
    return out


def inputs(draw: Draw) -> tuple[Tensor, int]:
    shape, src = draw.pick(tiny=(264, 40), realistic=(2048, 4096)), draw.ranks - 1
    return draw.normal(draw.ranks, *shape) if draw.rank == src else draw.normal(*shape), src
