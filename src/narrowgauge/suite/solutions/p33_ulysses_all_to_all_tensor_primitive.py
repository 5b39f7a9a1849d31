import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(x: Tensor, scatter_dim: int, gather_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return Kernels(group).swap(x, scatter_dim, gather_dim)
