import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._ulysses import scatter_packed
from narrowgauge.suite.solutions._link import Kernels


def solution(
    qkv_tensor: Tensor,
    seq_dim: int,
    group: dist.ProcessGroup | None = None,
    unpadded_dim_size: int | None = None,
    restore_shape: bool = True,
) -> Tensor:
    return scatter_packed(Kernels(group), qkv_tensor, seq_dim, unpadded_dim_size, restore_shape)
