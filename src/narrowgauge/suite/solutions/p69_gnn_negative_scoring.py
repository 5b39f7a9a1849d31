"""Counting the greater negatives needs no sort, and only the places cross."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(
    local_pos_scores: Tensor, local_neg_scores: Tensor, group: dist.ProcessGroup | None = None
) -> Tensor:
    greater = (local_neg_scores > local_pos_scores[:, None]).sum(1, dtype=torch.int32)
    return Kernels(group).join_rows(greater).long().add_(1)
