import torch.distributed as dist
from torch import Tensor

from narrowgauge import optim


def solution(
    x: Tensor,
    steps: int = 5,
    coefficient_type: str = "quintic",
    partition_dim: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    group = dist.group.WORLD if group is None else group
    return optim.newton_schulz(x, steps=steps, coefficients=coefficient_type, group=group, dim=partition_dim)
