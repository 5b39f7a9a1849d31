"""Clip sharded gradients by their global norm, in place.

`grad_tensors` is a list of bfloat16 tensors of any shapes, whose None entries are skipped. With the finite p
= `norm_type`, the norm is the p-th root of the sum of `abs(g) ** p` over all of them, on all ranks of
`fsdp_group`; None there means this rank alone. If it exceeds `max_norm`, every tensor is multiplied in place
by `max_norm / norm`. The result is the norm from before that, 0-d in float32. The tensors are judged too.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._clipping import Gradients, clip, device_of, draw_gradients, sum_powers

# The factor may be rounded to bfloat16.
RULES = Rules(in_place=(0,), tolerances={"argument 0": 0.006})


def reference(
    grad_tensors: Gradients,
    max_norm: float,
    norm_type: float = 2.0,
    fsdp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    total = sum_powers(grad_tensors, norm_type, [fsdp_group], device_of(grad_tensors))
    return clip(grad_tensors, total ** (1 / norm_type), max_norm)


def inputs(draw: Draw) -> tuple[Any, ...]:
    return draw_gradients(draw, draw.pick(tiny=4, realistic=256)), 1.0, 2.0, dist.group.WORLD
