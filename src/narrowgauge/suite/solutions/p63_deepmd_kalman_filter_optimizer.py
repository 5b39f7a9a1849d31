"""Each covariance is read twice and written once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.suite.problems.p63_deepmd_kalman_filter_optimizer import reference
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(
    H: Sequence[Tensor],
    error: Tensor,
    weights: Sequence[Tensor],
    P: Sequence[Tensor],
    kalman_lambda: float,
    kalman_nue: float = 0.9987,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    if not has_kernels(error):
        return reference(H, error, weights, P, kalman_lambda, kalman_nue)
    from narrowgauge.suite.solutions._kalman import find_gains, update_covariance

    link, sizes, P = Kernels(), [len(block) for block in P], [block.contiguous() for block in P]
    gains, total = find_gains(P, H)
    total = link.sum(total + kalman_lambda * len(sizes))
    new_P = [
        update_covariance(block, gain, total, 1 / kalman_lambda)
        for block, gain in zip(P, gains.split(sizes), strict=True)
    ]
    new_weights = torch.cat(list(weights)).addcmul_(gains, error / total)
    next_lambda = error.new_full((), kalman_nue * kalman_lambda + 1 - kalman_nue)
    return list(link.join(new_weights).split(sizes * link.size)), new_P, next_lambda
