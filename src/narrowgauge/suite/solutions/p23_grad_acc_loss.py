"""Nothing reaches the host."""

import torch
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(
    loss: Tensor,
    local_valid_tokens: Tensor,
    global_valid_tokens: Tensor,
    grad_normalized_loss: Tensor,
    grad_loss_sum: Tensor | None = None,
) -> tuple[Tensor, ...]:
    n = local_valid_tokens.float()
    loss_sum = Kernels().sum(torch.where(n.bool(), loss * n, n))
    total = global_valid_tokens.float()
    rate = grad_normalized_loss / total
    gradient = (rate if grad_loss_sum is None else rate + grad_loss_sum) * n
    return torch.stack([loss_sum / total, loss_sum, gradient]).to(loss.dtype).unbind()
