from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems._zero import cut
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._zero import differentiate, update


def solution(
    X_local: Tensor,
    y_local: Tensor,
    flat_param_shard: Tensor,
    param_shapes: Sequence[Sequence[int]],
    exp_avg_shard: Tensor,
    exp_avg_sq_shard: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
) -> tuple[Tensor, ...]:
    link = Kernels()
    theta = link.join(flat_param_shard.detach())
    g = torch.empty_like(theta)
    differentiate(X_local, y_local, cut(theta, param_shapes), cut(g, param_shapes))
    state = torch.stack([flat_param_shard, exp_avg_shard, exp_avg_sq_shard]).detach().unbind()
    g = g if link.size == 1 else comm.reduce_scatter(g, op="avg")
    update(state, g, (lr, beta1, beta2, eps, step), weight_decay)
    return state
