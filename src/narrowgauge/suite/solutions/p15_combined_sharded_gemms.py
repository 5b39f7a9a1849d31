import torch
from torch import Tensor

from narrowgauge import comm


def solution(x_local: Tensor, W1: Tensor, W2: Tensor) -> Tensor:
    rows = comm.all_to_all(x_local, scatter_dim=0, gather_dim=1)
    return torch.nn.functional.silu(rows @ W1, inplace=True) @ W2
