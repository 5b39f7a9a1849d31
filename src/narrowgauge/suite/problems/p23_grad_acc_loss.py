"""A loss that is a mean over the valid tokens of all ranks, and its gradient.

Every tensor is 0-d. The counts n = `local_valid_tokens` and N = `global_valid_tokens` are int64, and the rest
bfloat16, as are the results:

0. `normalized_loss`, which is `loss_sum / N`.
1. `loss_sum`, the sum over ranks of `loss * n`. A rank with n = 0 adds zero, even if its loss is not finite.
2. `grad_loss`, this rank's `grad_normalized_loss * n / N + grad_loss_sum * n`. None counts as zero.
"""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide


def reference(
    loss: Tensor,
    local_valid_tokens: Tensor,
    global_valid_tokens: Tensor,
    grad_normalized_loss: Tensor,
    grad_loss_sum: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    n, total = local_valid_tokens, global_valid_tokens
    loss_sum = Link().sum(wide(loss) * n if n else torch.zeros_like(wide(loss)))
    gradient = wide(grad_normalized_loss) * n / total
    gradient = gradient if grad_loss_sum is None else gradient + wide(grad_loss_sum) * n
    return (loss_sum / total).to(loss.dtype), loss_sum.to(loss.dtype), gradient.to(loss.dtype)


def inputs(draw: Draw) -> tuple[Tensor, ...]:
    counts = 1000 + draw.integers(3000, draw.ranks, shared=True)
    loss, gradient, of_sum = (0.5 + draw.normal(3).abs()).unbind()
    return loss, counts[draw.rank], counts.sum(), gradient, of_sum / 4096
