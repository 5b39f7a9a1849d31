"""A rank needs only its own experts' counts, so an all-to-all takes the place of the all-gather."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm


def solution(
    expert_mask: Tensor, num_experts: int, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, ...]:
    ranks, dtype = dist.get_world_size(group), expert_mask.dtype
    leaving = expert_mask.sum((1, 2)).view(ranks, num_experts // ranks)
    arriving = comm.all_to_all(leaving, group=group)
    splits = [counts.sum(1, dtype=torch.int64) for counts in (leaving, arriving)]
    return *splits, arriving.to(dtype), arriving.sum(0).to(dtype)
