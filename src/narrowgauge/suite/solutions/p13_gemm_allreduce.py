from torch import Tensor

from narrowgauge import fused


def solution(A_local: Tensor, B_local: Tensor) -> Tensor:
    return fused.matmul_all_reduce(A_local, B_local)
