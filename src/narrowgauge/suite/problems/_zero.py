"""What the data-parallel steps share: an MLP's gradients, Adam, and their inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, mse_loss

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import joined


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def cut(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([*map(math.prod, shapes)])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return cut(flat, [tensor.shape for tensor in like])


def gradients(X: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        W1, b1, W2, b2 = leaves = [parameter.detach().requires_grad_() for parameter in parameters]
        return torch.autograd.grad(mse_loss(linear(linear(X, W1, b1).relu(), W2, b2), y), leaves)


def adam(
    g: Tensor, m: Tensor, v: Tensor, settings: tuple[float, float, float, float, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """What to subtract from the parameters, and the new moments."""
    lr, beta1, beta2, eps, step = settings
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    return lr * (m / (1 - beta1**step)) / ((v / (1 - beta2**step)).sqrt() + eps), m, v


def train(
    sum_own_slice: Callable[[Tensor], Tensor],
    batch: tuple[Tensor, Tensor],
    parameters: Sequence[Tensor],
    moments: tuple[Tensor, Tensor],
    settings: tuple[float, float, float, float, int],
) -> tuple[Tensor, ...]:
    ranks = dist.get_world_size()
    theta = flatten(parameters)
    dist.broadcast(theta, 0)
    g = sum_own_slice(flatten(gradients(*batch, unflatten(theta, parameters)))) / ranks
    update, m, v = adam(g, *moments, settings)
    own = theta.chunk(ranks)[dist.get_rank()] - update
    return *unflatten(joined(own, 0), parameters), m, v


def draw_step(draw: Draw, *, shared: bool = False, whole: bool = False) -> tuple[Any, ...]:
    """The parameters may be `shared` by all ranks, and the moments `whole` rather than this rank's slice."""
    rows, width, hidden = draw.pick(tiny=(40, 72, 136), realistic=(1024, 1536, 6144))
    width, hidden = (size + -size % draw.ranks for size in (width, hidden))
    # On these grids, what enters the relu is exact and never zero, so no rounding can cross its kink.
    X = (draw.normal(rows, width) * 4).round() / 4
    W1 = (draw.normal(hidden, width, scale=width**-0.5, shared=shared) * 128).round() / 128
    b1 = (2 * draw.integers(256, hidden, shared=shared) - 255).bfloat16() / 1024
    parameters = (
        W1,
        b1,
        draw.normal(width, hidden, scale=hidden**-0.5, shared=shared),
        draw.normal(width, scale=0.1, shared=shared),
    )
    y = draw.normal(rows, width)
    # The moments are as large as two such gradients would leave them, so both they and the new one count.
    sizes = [g.float().square().mean().sqrt().expand(g.numel()) for g in gradients(X, y, parameters)]
    size = torch.cat(sizes) if whole else torch.cat(sizes).chunk(draw.ranks)[draw.rank]
    m = size * draw.normal(len(size), scale=0.1)
    v = size**2 * (0.001 + draw.normal(len(size), scale=0.001).abs())
    # Only an epsilon of the gradients' own size shows. The steps differ, so that neither can be assumed.
    eps, step = draw.pick(tiny=(2e-3, 2), realistic=(1e-8, 3))
    # The rate is of the weights' own size, so that bfloat16 shows the update.
    return X, y, *parameters, m.bfloat16(), v.bfloat16(), width**-0.5, 0.9, 0.999, eps, step
