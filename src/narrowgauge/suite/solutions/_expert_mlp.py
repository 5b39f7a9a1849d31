"""Layers in which each rank has one MLP, made of `nn.Linear` modules."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from narrowgauge import moe
from narrowgauge.comm.members import resolve_group
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.operand import as_bf16
from narrowgauge.gemm import grouped_mm
from narrowgauge.moe.activations import SWIGLU
from narrowgauge.moe.kernels import kernels


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


Layers = Sequence[nn.Linear | Projection]


def choose_experts(x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    """Each token's largest probabilities in float32, and their experts."""
    weights, ids = linear(x, weight, bias).softmax(1, dtype=torch.float32).topk(top_k, sorted=False)
    return weights, ids


def swiglu(hidden: Sequence[Tensor]) -> Tensor:
    """Of a gate and an up, in one pass."""
    out, ones = torch.empty_like(hidden[0]), hidden[0].new_ones(len(hidden[0]), dtype=torch.float32)
    kernels(choose_backend(out.device)).activate(hidden, ones, SWIGLU, as_bf16(out), "", None)
    return out


def apply_mlp(rows: Tensor, layers: Layers, used: Tensor | None = None) -> Tensor:
    """With `used`, one count on the device, later rows cost no GEMM work."""

    def project(x: Tensor, layer: nn.Linear | Projection) -> Tensor:
        if used is None:
            return linear(x, layer.weight, layer.bias)
        bias = None if layer.bias is None else layer.bias[None]
        return grouped_mm(x, layer.weight.T[None], used, recipe="bf16", bias=bias)

    return project(swiglu([project(rows, layer) for layer in layers[:2]]), layers[2])


def visit_team(
    x: Tensor, weights: Tensor, members: Tensor, size: int, layers: Layers, group: dist.ProcessGroup | None
) -> Tensor:
    """Each token's weighted sum of the MLPs of `members`, which count within its run of `size` ranks."""
    if size == 1:
        return apply_mlp(x, layers).mul_(weights.sum(1, keepdim=True))
    group = resolve_group(group)
    # Slots that name the same rank become the first of them, so that its MLP sees the token once.
    is_same = members[:, :, None] == members[:, None, :]
    weights = (is_same * weights[:, None, :]).sum(2)
    expert_ranks = (members + group.rank() // size * size).masked_fill(is_same.tril(-1).any(2), -1)
    capacity = max(size * len(x), 1)
    sent = moe.dispatch(x, expert_ranks, weights, group.size(), group=group, wire=None, capacity=capacity)
    return moe.combine(apply_mlp(sent.rows, layers, sent.offs), sent)
