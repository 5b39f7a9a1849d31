"""The gradients of the LoRA factors that all experts share, summed over an expert-parallel group.

Each expert has a gate, an up and a down projection, and LoRA adds `x @ A.T @ B.T` to each. All experts of all
ranks share the factors on the tokens' side: A of gate and of up, and B of down. The others are each expert's
own.

A rank has L experts and R rows, sorted by expert. `offs` is (L,) in int32 on the device: expert e has the
rows from `offs[e - 1]`, or 0, up to `offs[e]`. An expert may have none. Rows past the last offset hold finite
values that must not count. The other tensors are bfloat16:

    x, grad_out                        (R, H)     the experts' input, and their output's gradient
    grad_gate, grad_up, activations    (R, I)     the gradients of gate's and up's outputs, and down's input
    gate_b, up_b                       (L, I, r)
    down_a                             (L, r, I)

With [e] for an expert's rows or matrix, and sums over all experts of all ranks in `group` (None for all
ranks), every rank returns three new bfloat16 tensors:

    grad_gate_a = sum((grad_gate[e] @ gate_b[e]).T @ x[e])               (r, H)
    grad_up_a   = sum((grad_up[e] @ up_b[e]).T @ x[e])                   (r, H)
    grad_down_b = sum(grad_out[e].T @ (activations[e] @ down_a[e].T))    (H, r)
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(
    x: Tensor,
    grad_gate: Tensor,
    grad_up: Tensor,
    activations: Tensor,
    grad_out: Tensor,
    gate_b: Tensor,
    up_b: Tensor,
    down_a: Tensor,
    offs: Tensor,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, ...]:
    ends = offs.tolist()

    def grouped_mm(rows: Tensor, factors: Tensor) -> Tensor:
        parts = rows.tensor_split(ends)[:-1]
        return torch.cat([part @ factor for part, factor in zip(parts, factors, strict=True)])

    gradients = (
        grouped_mm(grad_gate, gate_b).T @ x[: ends[-1]],
        grouped_mm(grad_up, up_b).T @ x[: ends[-1]],
        grad_out[: ends[-1]].T @ grouped_mm(activations, down_a.mT),
    )
    for gradient in gradients:
        dist.all_reduce(gradient, group=group)
    return gradients


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, hidden, width, rank, local = draw.pick(
        tiny=(300, 136, 72, 8, 3), realistic=(65536, 2048, 768, 16, 128 // draw.ranks)
    )
    loads = draw.normal(local, scale=0.5).float().exp()
    loads[1] = 0
    offs = (loads.cumsum(0) / loads.sum() * (rows - rows // 16)).int().cummax(0).values
    return (
        *(draw.normal(rows, columns) for columns in (hidden, width, width, width, hidden)),
        draw.normal(local, width, rank, scale=width**-0.5),
        draw.normal(local, width, rank, scale=width**-0.5),
        draw.normal(local, rank, width, scale=width**-0.5),
        offs,
        None,
    )
