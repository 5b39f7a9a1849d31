"""A training step with sharded parameters, gradients and moments.

The batch, the MLP and its loss are problem 41's, and all tensors are bfloat16. The ranks' `flat_param_shard`,
each (P,), join into W1, b1, W2 and b2, whose shapes are `param_shapes`. g is this rank's P elements of the
mean over ranks of the losses' gradients. AdamW sets `m = beta1 * m + (1 - beta1) * g` and
`v = beta2 * v + (1 - beta2) * g * g`, and subtracts
`lr * (m / (1 - beta1**step)) / (sqrt(v / (1 - beta2**step)) + eps) + lr * weight_decay * shard` from the
shard.

A rank returns its new `(shard, m, v)`. Nothing is gathered afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._zero import adam, cut, draw_step, flatten, gradients


def reference(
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
    link, shard = Link(), flat_param_shard
    whole = flatten(gradients(X_local, y_local, cut(link.join(shard), param_shapes)))
    dist.reduce_scatter_tensor(g := torch.empty_like(shard), whole)
    update, m, v = adam(g / link.size, exp_avg_shard, exp_avg_sq_shard, (lr, beta1, beta2, eps, step))
    return shard - update - lr * weight_decay * shard, m, v


def inputs(draw: Draw) -> tuple[Any, ...]:
    X, y, *parameters, m, v, lr, beta1, beta2, eps, step = draw_step(draw, shared=True)
    shard = flatten(parameters).chunk(draw.ranks)[draw.rank]
    shapes = tuple(tuple(each.shape) for each in parameters)
    # A tenth of each weight decays, so that bfloat16 shows it.
    return X, y, shard, shapes, m, v, lr, beta1, beta2, eps, 0.1 / lr, step
