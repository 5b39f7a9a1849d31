"""What the two problems of clipping share."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide

Gradients = list[Tensor | None]


def sum_powers(
    gradients: Gradients, order: float, groups: Sequence[dist.ProcessGroup | None], device: torch.device
) -> Tensor:
    """Of `abs(g) ** order`, and then over each group that is not None."""
    terms = (wide(g).abs().pow(order).sum() for g in gradients if g is not None)
    total = sum(terms, torch.zeros((), device=device))
    for group in groups:
        total = total if group is None else Link(group).sum(total)
    return total


def clip(gradients: Gradients, norm: Tensor, max_norm: float) -> Tensor:
    if norm > max_norm:
        for g in gradients:
            if g is not None:
                g.copy_(wide(g) * (max_norm / norm))
    return norm


def device_of(gradients: Gradients) -> torch.device:
    return next((g.device for g in gradients if g is not None), torch.get_default_device())


def draw_gradients(draw: Draw, count: int) -> Gradients:
    """Matrices and vectors of mixed sizes, and a None."""
    side = draw.pick(tiny=18, realistic=1024)
    shapes = [(side, side * (1 + index % 3)) if index % 2 else (side * 3,) for index in range(count)]
    return [None, *(draw.normal(*shape) for shape in shapes)]
