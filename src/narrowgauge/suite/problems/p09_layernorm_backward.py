"""The gradients of a layer norm's gain and bias, over rows that are sharded.

`X_hat`, the normalized input, and `dY` are (rows, H) in bfloat16. Every rank returns `(d_gamma, d_beta)`,
each (H,): the sums of `dY * X_hat` and of `dY` over the rows of all ranks.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(X_hat: Tensor, dY: Tensor) -> tuple[Tensor, Tensor]:
    return Link().sum((dY * X_hat).sum(0)), Link().sum(dY.sum(0))


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    shape = draw.pick(tiny=(70, 100), realistic=(16384, 4096))
    return draw.normal(*shape), draw.normal(*shape)
