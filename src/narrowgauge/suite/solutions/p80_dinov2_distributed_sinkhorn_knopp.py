"""Q is the first matrix between a factor for each row and one for each column, so only those are iterated."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(
    teacher_output: Tensor,
    teacher_temp: float,
    n_masked_patches_tensor: Tensor,
    n_iterations: int = 3,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    link, q = Kernels(group), (teacher_output.float() / teacher_temp).exp_()
    if not n_iterations:
        return q.mul_(link.sum(n_masked_patches_tensor) / link.sum(q.sum()))
    by_row = q.new_ones(len(q))
    for _ in range(n_iterations):
        sums = link.sum(by_row @ q)
        # The mean cancels. Without it the factors drift by K / B each time, out of float32's range.
        by_column = sums.mean() / sums
        by_row = (q @ by_column).reciprocal_()
    return q.mul_(by_column).mul_(by_row[:, None])
