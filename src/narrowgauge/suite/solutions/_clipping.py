"""Clipping without a read on the host, in a few launches for any number of tensors."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.runtime.compat.eager import foreach_mul_, foreach_norm
from narrowgauge.suite.problems._clipping import Gradients
from narrowgauge.suite.solutions._link import Kernels


def sum_powers(
    gradients: Gradients, order: float, groups: Sequence[dist.ProcessGroup | None], device: torch.device
) -> Tensor:
    total = torch.zeros((), device=device)
    if present := _present(gradients):
        total = torch.stack(foreach_norm(present, ord=order, dtype=torch.float32)).pow(order).sum()
    for group in groups:
        total = total if group is None else Kernels(group).sum(total)
    return total


def scale(gradients: Gradients, norm: Tensor, max_norm: float, factor: float = 1.0) -> None:
    if present := _present(gradients):
        multiplier = torch.where(norm > max_norm, max_norm / norm, 1.0) * factor
        # foreach takes a factor only in the tensors' own dtype.
        foreach_mul_(present, multiplier.to(present[0].dtype))


def _present(gradients: Gradients) -> list[Tensor]:
    return [g for g in gradients if g is not None]
