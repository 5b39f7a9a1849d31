"""Clip the gradients of dense layers and of experts by one norm, in place.

Both lists are as in problem 21, with p = `norm_type`. A group that is None skips its sum.

1. The experts' gradients are divided by `ep_size`, whether or not they are then clipped.
2. a is the sum of `abs(g) ** p` over the other gradients, and over `fsdp_group`.
3. b is that of the experts' gradients, over `ep_fsdp_group` and then over `ep_group`.
4. The norm is the p-th root of a + b. If it exceeds `max_norm`, both lists are multiplied by
   `max_norm / norm`.

The result is the norm, 0-d in float32. The tensors are judged too.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._clipping import Gradients, clip, device_of, draw_gradients, sum_powers

# The factor may be rounded to bfloat16.
RULES = Rules(in_place=(0, 1), tolerances={"argument 0": 0.006, "argument 1": 0.006})


def reference(
    non_ep_grad_tensors: Gradients,
    ep_grad_tensors: Gradients,
    max_norm: float,
    norm_type: float = 2.0,
    ep_size: int = 1,
    fsdp_group: dist.ProcessGroup | None = None,
    ep_fsdp_group: dist.ProcessGroup | None = None,
    ep_group: dist.ProcessGroup | None = None,
) -> Tensor:
    both = [*non_ep_grad_tensors, *ep_grad_tensors]
    for g in ep_grad_tensors:
        if g is not None and ep_size > 1:
            g.div_(ep_size)
    dense = sum_powers(non_ep_grad_tensors, norm_type, [fsdp_group], device_of(both))
    experts = sum_powers(ep_grad_tensors, norm_type, [ep_fsdp_group, ep_group], device_of(both))
    return clip(both, (dense + experts) ** (1 / norm_type), max_norm)


def inputs(draw: Draw) -> tuple[Any, ...]:
    # A power of two, so that the division rounds nothing.
    ep_size = 2 if draw.ranks % 2 == 0 else 1
    lists = [draw_gradients(draw, draw.pick(tiny=2, realistic=128)) for _ in range(2)]
    grid = draw.grid(ep_size)
    return *lists, 1.0, 2.0, ep_size, dist.group.WORLD, grid.outer, grid.inner
