import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.solutions._rooted import gather


def solution(tensor: Tensor, dst: int = 0) -> Tensor:
    """Every rank sums a part, so `dst` receives under two tensors' bytes, however many ranks there are."""
    flat = tensor.flatten()
    if padding := -len(flat) % dist.get_world_size():
        flat = torch.nn.functional.pad(flat, (0, padding))
    parts = gather(comm.reduce_scatter(flat), dst)
    return parts.flatten()[: tensor.numel()].view(tensor.shape) if dist.get_rank() == dst else tensor
