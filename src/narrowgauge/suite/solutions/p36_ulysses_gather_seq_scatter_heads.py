import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._ulysses import trim
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x: Tensor, seq_dim: int, head_dim: int, group: dist.ProcessGroup | None = None, unpadded_dim_size: int = 0
) -> Tensor:
    link = Kernels(group)
    return trim(link, link.swap(x, head_dim, seq_dim), seq_dim, unpadded_dim_size)
