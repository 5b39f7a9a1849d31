import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm


def solution(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    return comm.all_gather(x, dim=1, group=group)
