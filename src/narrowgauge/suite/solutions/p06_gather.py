import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._rooted import gather


def solution(tensor: Tensor, dst: int = 0) -> Tensor:
    stack = gather(tensor, dst)
    return stack if dist.get_rank() == dst else tensor
