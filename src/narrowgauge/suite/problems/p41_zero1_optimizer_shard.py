"""A training step of ZeRO stage 1: Adam's state is sharded, and the gradient is not.

Each of W ranks holds a batch of its own, `X_local`, (B, D), and `y_local`, (B, O). The parameters are `W1`,
(H, D), `b1`, (H,), `W2`, (O, H), and `b2`, (O,); flattened and joined in that order, they are theta, of P
elements. Only rank 0's values count. Rank r owns the r-th of W equal slices of theta, and holds that slice's
moments, m = `exp_avg_part` and v = `exp_avg_sq_part`, (P / W,). All tensors are bfloat16.

1. Broadcast theta from rank 0.
2. A rank's loss is the mean over all elements of `(relu(X @ W1.T + b1) @ W2.T + b2 - y) ** 2`.
3. g is the mean over ranks of the losses' gradients. The whole gradient is all-reduced, so every rank has
   all of g. That is the only difference from problem 42.
4. On the slice that it owns, a rank sets `m = beta1 * m + (1 - beta1) * g`,
   `v = beta2 * v + (1 - beta2) * g * g`, and
   `theta -= lr * (m / (1 - beta1**step)) / (sqrt(v / (1 - beta2**step)) + eps)`.
5. All-gather the slices.

Every rank returns the new `(W1, b1, W2, b2, m, v)`: whole parameters, and its own moments.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._zero import draw_step, train


def reference(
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
    return train(_sum_own_slice, (X_local, y_local), (W1, b1, W2, b2), moments, settings)


def _sum_own_slice(gradient: Tensor) -> Tensor:
    dist.all_reduce(gradient)
    return gradient.chunk(dist.get_world_size())[dist.get_rank()]


def inputs(draw: Draw) -> tuple[Tensor | float, ...]:
    return draw_step(draw)
