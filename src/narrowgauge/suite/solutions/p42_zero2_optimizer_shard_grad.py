from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.solutions._zero import train


def solution(
    X_local: Tensor,
    y_local: Tensor,
    W1: Tensor,
    b1: Tensor,
    W2: Tensor,
    b2: Tensor,
    exp_avg_part: Tensor,
    exp_avg_sq_part: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> tuple[Tensor, ...]:
    moments, settings = (exp_avg_part, exp_avg_sq_part), (lr, beta1, beta2, eps, step)
    return train(_average_own_slice, (X_local, y_local), (W1, b1, W2, b2), moments, settings)


def _average_own_slice(gradient: Tensor) -> Tensor:
    return comm.reduce_scatter(gradient, op="avg")
