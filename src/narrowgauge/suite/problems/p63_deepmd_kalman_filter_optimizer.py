"""One step of DeePMD's Kalman-filter optimizer, whose covariance is block-diagonal.

Each rank holds lists of float32 blocks: gradients H[i] and weights[i] of shape (n_i, 1), and covariances P[i]
of shape (n_i, n_i). The sizes n_i are the same on all ranks. It also holds its own error, without dimensions.
With lam = kalman_lambda and nue = kalman_nue:

    K[i] = P[i] @ H[i]
    A = 1 / (the sum, over all ranks and all their blocks, of lam + H[i].T @ K[i])
    new weights[i] = weights[i] + A * error * K[i]
    new P[i] = (P[i] - A * K[i] @ K[i].T) / lam

Return a list of all ranks' new weights, in rank order; a list of this rank's new P; and nue * lam + 1 - nue
as a tensor without dimensions. All are float32. Leave the arguments unchanged, the lists included, and
exchange only tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import joined


def reference(
    H: Sequence[Tensor],
    error: Tensor,
    weights: Sequence[Tensor],
    P: Sequence[Tensor],
    kalman_lambda: float,
    kalman_nue: float = 0.9987,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    gains = [covariance @ gradient for covariance, gradient in zip(P, H, strict=True)]
    total = (torch.cat(list(H)) * torch.cat(gains)).sum() + kalman_lambda * len(H)
    dist.all_reduce(total)
    new_weights = [weight + error / total * gain for weight, gain in zip(weights, gains, strict=True)]
    new_P = [(block - gain / total @ gain.T) / kalman_lambda for block, gain in zip(P, gains, strict=True)]
    return _gather(new_weights), new_P, error.new_full((), kalman_nue * kalman_lambda + 1 - kalman_nue)


def _gather(blocks: Sequence[Tensor]) -> list[Tensor]:
    everyone = joined(torch.cat(list(blocks)), 0)
    return list(everyone.split([len(block) for block in blocks] * dist.get_world_size()))


def inputs(draw: Draw) -> tuple[Any, ...]:
    sizes = draw.pick(tiny=(136, 17), realistic=(1360, 10240, 9760, 5104))

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return draw.normal(*shape, scale=scale, dtype=torch.float32)

    def covariance(size: int) -> Tensor:
        noise = normal(size, size, scale=0.1 * size**-0.5)
        block = noise + noise.T
        block.diagonal().add_(1)
        return block

    gradients = [normal(size, 1, scale=2 * size**-0.5) for size in sizes]
    weights = [normal(size, 1, scale=0.1 * size**-0.5) for size in sizes]
    return gradients, 1 + normal().abs(), weights, [covariance(size) for size in sizes], 0.98, 0.9987


def _unlearnt(
    H: Sequence[Tensor],
    error: Tensor,
    weights: Sequence[Tensor],
    P: Sequence[Tensor],
    kalman_lambda: float,
    *_: float,
) -> dict[int, list[Tensor]]:
    return {0: _gather(weights), 1: [block.double() / kalman_lambda for block in P]}


RULES = Rules(before=_unlearnt)
