import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._ulysses import scatter_sequence
from narrowgauge.suite.solutions._link import Kernels


def solution(x: Tensor, seq_dim: int, head_dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    return scatter_sequence(Kernels(group), x, seq_dim, head_dim)
