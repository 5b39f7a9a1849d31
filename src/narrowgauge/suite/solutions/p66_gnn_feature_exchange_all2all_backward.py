import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._tables import send_rotated
from narrowgauge.suite.solutions._link import Kernels


def solution(
    grad_output: Tensor,
    seed_inverse_ids: Tensor,
    seed_size: int,
    counts_sent: list[int],
    counts_received: list[int],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    rows = send_rotated(Kernels(group), grad_output, counts_sent, counts_received)
    return rows.new_zeros(seed_size, rows.shape[1]).index_add_(0, seed_inverse_ids, rows)
