"""An Adam step on each rank's shard, and a gather of the new parameters.

The four tensors are (P,) in bfloat16, and the gradient g is reduced already. With
`m = beta1 * exp_avg + (1 - beta1) * g` and `v = beta2 * exp_avg_sq + (1 - beta2) * g * g`, the update is
`lr * (m / (1 - beta1**step)) / (sqrt(v / (1 - beta2**step)) + eps)`. Every rank returns all ranks'
`master_shard` less its update, joined: (W P,). It is judged by that update.
"""

from typing import Any

from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._zero import adam

RULES = Rules(before=lambda grad, master, *_: {0: Link().join(master)})


def reference(
    grad_shard: Tensor,
    master_shard: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> Tensor:
    return Link().join(master_shard - adam(grad_shard, exp_avg, exp_avg_sq, (lr, beta1, beta2, eps, step))[0])


def inputs(draw: Draw) -> tuple[Any, ...]:
    size = draw.pick(tiny=1003, realistic=2**25)
    moments = draw.normal(size, scale=0.1), 0.001 + draw.normal(size, scale=0.001).abs()
    # The rate is of the weights' own size, so that bfloat16 shows the update.
    return draw.normal(size), draw.normal(size, scale=0.02), *moments, 0.02, 0.9, 0.999, 0.1, 3
