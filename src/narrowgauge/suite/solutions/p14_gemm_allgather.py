from torch import Tensor

from narrowgauge import comm


def solution(A: Tensor, B: Tensor) -> Tensor:
    return comm.all_gather(A @ B, dim=1)
