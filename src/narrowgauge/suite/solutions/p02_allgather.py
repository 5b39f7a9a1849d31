from torch import Tensor

from narrowgauge import comm


def solution(tensor: Tensor) -> Tensor:
    return comm.all_gather(tensor[None])
