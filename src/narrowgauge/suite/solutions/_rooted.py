"""A gather whose bytes go to one rank alone."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm


def gather(x: Tensor, dst: int) -> Tensor:
    """All ranks' tensors stacked on rank `dst`, and no rows on the others."""
    ranks = dist.get_world_size()
    splits = torch.zeros(ranks, dtype=torch.int32, device=x.device)
    splits[dst].fill_(1)
    return comm.all_to_all_v(x[None], splits, capacity=ranks if dist.get_rank() == dst else 0)[0]
