"""Sinkhorn's balancing of scores whose rows are sharded.

`teacher_output` is (rows, K) in float32, and rows differ by rank. `n_masked_patches_tensor` is (1,) in int64,
and B is its sum over the ranks of `group`. Over all their rows, Q starts as
`exp(teacher_output / teacher_temp)`, divided by its total. Then, `n_iterations` times, each column is divided
by K times its sum, and each row by B times its sum. A rank returns its own rows of `B * Q`, in float32.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide


def reference(
    teacher_output: Tensor,
    teacher_temp: float,
    n_masked_patches_tensor: Tensor,
    n_iterations: int = 3,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    link, q = Link(group), (wide(teacher_output) / teacher_temp).exp()
    rows = link.sum(n_masked_patches_tensor.clone())
    q /= link.sum(q.sum())
    for _ in range(n_iterations):
        q /= q.shape[1] * link.sum(q.sum(0))
        q /= rows * q.sum(1, keepdim=True)
    return q * rows


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, columns = draw.pick(tiny=(9, 70), realistic=(1024, 16384))
    x = draw.normal(rows + draw.rank, columns, scale=0.05, dtype=torch.float32)
    # Each rank favours other columns, so that its own sums are far from everyone's.
    x += draw.normal(columns, scale=0.05, dtype=torch.float32)
    return x, 0.07, torch.tensor([rows + draw.rank], device=draw.device), 3, None
