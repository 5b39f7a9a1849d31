"""The passes in plain PyTorch. `Kernels` describes each function."""

import torch
from torch import Tensor

from narrowgauge.optim.kernels import Descent, Momentum


def stage(
    x: Tensor, buffer: Tensor | None, momentum: Momentum | None, staged: Tensor | None, sum_squares: Tensor
) -> None:
    x = _widened(x)
    if buffer is not None and momentum is not None:
        buffer.copy_(buffer.to(x.dtype).lerp(x, 1 - momentum.value))
        x = x.lerp(buffer.to(x.dtype), momentum.value) if momentum.nesterov else buffer
    if x.dtype == torch.float64 and staged is not None and staged.dtype != x.dtype:
        # Its range is wider than bfloat16's.
        x = x / x.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    if staged is None:
        staged = x
    else:
        staged.zero_()[:, : x.shape[1], : x.shape[2]] = x
    sum_squares.zero_()[:, 0] = torch.linalg.vector_norm(staged, dim=(1, 2), dtype=torch.float64).square()


def normalize(staged: Tensor, sum_squares: Tensor, norm: float, out: Tensor) -> None:
    total = sum_squares.sum(1)[:, None, None]
    root = torch.where(total == 0, 0, norm * total.rsqrt()).sqrt().float()
    out.copy_(staged * root * root)


def apply(result: Tensor, scale: float, descent: Descent | None, target: Tensor) -> None:
    update = result[:, : target.shape[1], : target.shape[2]].float() * scale
    if descent is not None:
        update = _widened(target) * (1 - descent.lr * descent.weight_decay) - descent.lr * update
    target.copy_(update)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
