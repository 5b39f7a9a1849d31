"""Grouped GEMMs narrow the rows to r columns. The shared factors then need dense GEMMs, and one sum."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.gemm import grouped_mm
from narrowgauge.suite.solutions._link import Kernels


@torch.no_grad()
def solution(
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
    gradients = x.new_empty((3, gate_b.shape[2], x.shape[1]))
    products = ((grad_gate, gate_b, x), (grad_up, up_b, x), (activations, down_a.mT, grad_out))
    for (rows, factors, tokens), gradient in zip(products, gradients, strict=True):
        # Rows past the last offset come out as zeros, so they add nothing.
        torch.mm(grouped_mm(rows, factors, offs, recipe="bf16").T, tokens, out=gradient)
    gradients = Kernels(group).sum(gradients)
    return gradients[0].clone(), gradients[1].clone(), gradients[2].T.contiguous()
