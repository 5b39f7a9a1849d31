import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(x: Tensor, gather_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return Kernels(group).join_rows(x.movedim(gather_dim, 0)).movedim(0, gather_dim).contiguous()
