import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._clipping import Gradients, device_of
from narrowgauge.suite.solutions._clipping import scale, sum_powers


def solution(
    grad_tensors: Gradients,
    max_norm: float,
    norm_type: float = 2.0,
    fsdp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    norm = sum_powers(grad_tensors, norm_type, [fsdp_group], device_of(grad_tensors)) ** (1 / norm_type)
    scale(grad_tensors, norm, max_norm)
    return norm
