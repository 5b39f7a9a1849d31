from torch import Tensor

from narrowgauge import comm


def solution(A_local: Tensor, B: Tensor) -> Tensor:
    """`fused.all_gather_matmul` joins rows, whereas these shards are columns."""
    return comm.all_gather(A_local, dim=1) @ B
