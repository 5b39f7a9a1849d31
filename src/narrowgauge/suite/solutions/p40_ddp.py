import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems._zero import flatten, unflatten
from narrowgauge.suite.solutions._zero import differentiate, update


def solution(
    X_local: Tensor,
    y_local: Tensor,
    W1: Tensor,
    b1: Tensor,
    W2: Tensor,
    b2: Tensor,
    exp_avg_W1: Tensor,
    exp_avg_b1: Tensor,
    exp_avg_W2: Tensor,
    exp_avg_b2: Tensor,
    exp_avg_sq_W1: Tensor,
    exp_avg_sq_b1: Tensor,
    exp_avg_sq_W2: Tensor,
    exp_avg_sq_b2: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> tuple[Tensor, ...]:
    is_alone = dist.get_world_size() == 1
    parameters = (W1, b1, W2, b2)
    exp_avgs = (exp_avg_W1, exp_avg_b1, exp_avg_W2, exp_avg_b2)
    exp_avg_sqs = (exp_avg_sq_W1, exp_avg_sq_b1, exp_avg_sq_W2, exp_avg_sq_b2)
    flat = flatten([*parameters, *exp_avgs, *exp_avg_sqs]).detach()
    state = (flat if is_alone else comm.broadcast(flat)).chunk(3)
    g = torch.empty_like(state[0])
    differentiate(X_local, y_local, unflatten(state[0], parameters), unflatten(g, parameters))
    update(state, g if is_alone else comm.all_reduce(g, op="avg"), (lr, beta1, beta2, eps, step), 0.0)
    return tuple(part for each in state for part in unflatten(each, parameters))
