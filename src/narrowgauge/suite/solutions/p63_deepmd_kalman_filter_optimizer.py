"""Each covariance is read twice and written once."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.core.backend import choose_backend
from narrowgauge.suite.problems.p63_deepmd_kalman_filter_optimizer import reference


def solution(
    H: Sequence[Tensor],
    error: Tensor,
    weights: Sequence[Tensor],
    P: Sequence[Tensor],
    kalman_lambda: float,
    kalman_nue: float = 0.9987,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    if choose_backend(error.device) == "reference":
        return reference(H, error, weights, P, kalman_lambda, kalman_nue)
    from narrowgauge.suite.solutions._kalman import find_gains, update_covariance

    sizes, ranks, P = [len(block) for block in P], dist.get_world_size(), [block.contiguous() for block in P]
    gains, total = find_gains(P, H)
    total = total + kalman_lambda * len(sizes)
    total = comm.all_reduce(total) if ranks > 1 else total
    new_P = [
        update_covariance(block, gain, total, 1 / kalman_lambda)
        for block, gain in zip(P, gains.split(sizes), strict=True)
    ]
    new_weights = torch.cat(list(weights)).addcmul_(gains, error / total)
    everyone = comm.all_gather(new_weights) if ranks > 1 else new_weights
    next_lambda = error.new_full((), kalman_nue * kalman_lambda + 1 - kalman_nue)
    return list(everyone.split(sizes * ranks)), new_P, next_lambda
