from torch import Tensor

from narrowgauge import comm


def solution(A_local: Tensor, B: Tensor) -> Tensor:
    """The gather puts the columns in place, so nothing is transposed."""
    return comm.all_gather(A_local, dim=1) @ B
