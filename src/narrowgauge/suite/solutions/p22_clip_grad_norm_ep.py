"""The division by `ep_size` joins the clipping factor, so each gradient is written once."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._clipping import Gradients, device_of
from narrowgauge.suite.solutions._clipping import scale, sum_powers


def solution(
    non_ep_grad_tensors: Gradients,
    ep_grad_tensors: Gradients,
    max_norm: float,
    norm_type: float = 2.0,
    ep_size: int = 1,
    fsdp_group: dist.ProcessGroup | None = None,
    ep_fsdp_group: dist.ProcessGroup | None = None,
    ep_group: dist.ProcessGroup | None = None,
) -> Tensor:
    device = device_of([*non_ep_grad_tensors, *ep_grad_tensors])
    dense = sum_powers(non_ep_grad_tensors, norm_type, [fsdp_group], device)
    experts = sum_powers(ep_grad_tensors, norm_type, [ep_fsdp_group, ep_group], device)
    norm = dense.add(experts, alpha=ep_size**-norm_type) ** (1 / norm_type)
    scale(non_ep_grad_tensors, norm, max_norm)
    scale(ep_grad_tensors, norm, max_norm, 1 / ep_size)
    return norm
