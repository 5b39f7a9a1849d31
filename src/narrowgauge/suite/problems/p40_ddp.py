"""A training step of plain data parallelism.

The batch, the MLP and its loss are problem 41's, and all tensors are bfloat16. Only rank 0's parameters and
moments count, so they are broadcast. g is the mean over ranks of the losses' gradients. Adam sets
`m = beta1 * m + (1 - beta1) * g`, `v = beta2 * v + (1 - beta2) * g * g`, and
`theta -= lr * (m / (1 - beta1**step)) / (sqrt(v / (1 - beta2**step)) + eps)`.

Every rank returns twelve tensors: the new parameters, first moments and second moments, each for W1, b1, W2
and b2.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._zero import adam, draw_step, flatten, gradients, unflatten


def reference(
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
    link = Link()
    parameters = (W1, b1, W2, b2)
    exp_avgs = (exp_avg_W1, exp_avg_b1, exp_avg_W2, exp_avg_b2)
    exp_avg_sqs = (exp_avg_sq_W1, exp_avg_sq_b1, exp_avg_sq_W2, exp_avg_sq_b2)
    dist.broadcast(state := flatten([*parameters, *exp_avgs, *exp_avg_sqs]), 0)
    theta, m, v = state.chunk(3)
    g = link.sum(flatten(gradients(X_local, y_local, unflatten(theta, parameters)))) / link.size
    update, m, v = adam(g, m, v, (lr, beta1, beta2, eps, step))
    return tuple(part for flat in (theta - update, m, v) for part in unflatten(flat, parameters))


def inputs(draw: Draw) -> tuple[Any, ...]:
    X, y, W1, b1, W2, b2, m, v, *settings = draw_step(draw, whole=True)
    parameters = (W1, b1, W2, b2)
    return X, y, *parameters, *unflatten(m, parameters), *unflatten(v, parameters), *settings
