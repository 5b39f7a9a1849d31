from torch import Tensor

from narrowgauge import comm


def solution(tensor: Tensor, src: int = 0) -> Tensor:
    return comm.broadcast(tensor, src=src)
