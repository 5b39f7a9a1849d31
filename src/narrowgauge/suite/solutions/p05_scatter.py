import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm


def solution(tensor: Tensor, src: int = 0) -> Tensor:
    is_source = dist.get_rank() == src
    splits = torch.full((dist.get_world_size(),), int(is_source), dtype=torch.int32, device=tensor.device)
    return comm.all_to_all_v(tensor if is_source else tensor[None], splits, capacity=1)[0][0]
