import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(
    local_tensor: Tensor,
    input_split_sizes: list[int] | None = None,
    output_split_sizes: list[int] | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return Kernels(group).send(local_tensor, input_split_sizes, output_split_sizes)
