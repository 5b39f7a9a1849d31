"""The passes in plain PyTorch. `Kernels` describes each function."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.operand import Operand
from narrowgauge.moe.kernels import Hidden, Order, empty_activations, gate_and_up, two_passes
from narrowgauge.quant.blockwise.cast import cast_fp8


def sort_slots(expert_ids: Tensor, out: Order) -> None:
    ids, experts = expert_ids.flatten(), out.offs.shape[0]
    keys, slot_of_row = ids.clamp(-1, experts).remainder(experts + 1).int().sort(stable=True)
    out.slot_of_row.copy_(slot_of_row)
    out.in_tail.copy_(keys == experts)
    out.token_of_row.copy_(slot_of_row // max(expert_ids.shape[1], 1))
    # A scatter would be slow in torch's deterministic mode.
    out.row_of_slot.view(-1).copy_(slot_of_row.int().argsort())
    expert = torch.arange(experts, dtype=keys.dtype, device=ids.device)
    out.offs.copy_(torch.searchsorted(keys, expert, right=True))


def sort_weights(weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
    out[row_of_slot] = weights.float().where(_has_expert(row_of_slot, offs), 0)


def unsort_weights(row_weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
    out.copy_(row_weights[row_of_slot].where(_has_expert(row_of_slot, offs), 0))


def _has_expert(rows: Tensor, offs: Tensor) -> Tensor:
    # The sum is of one offset, or of none if there are no experts.
    return rows < offs[-1:].sum()


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    out.copy_(x[index])


def gather_panels(x: Operand, index: Tensor, out: Operand) -> None:
    out.data.view(torch.uint8).copy_(x.data.view(torch.uint8)[:, :, index])
    out.scale.copy_(x.scale[:, :, index])


def sum_rows(parts: Sequence[Tensor], index: Tensor, out: Tensor, row_weights: Tensor | None = None) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    for rows in index.unbind(1):
        for part in parts:
            values = part[rows] if row_weights is None else part[rows] * row_weights[rows, None]
            total += values.masked_fill(rows[:, None] < 0, 0)
    out.copy_(total)


def clear_rows(expert_of_row: Tensor, out: Tensor) -> None:
    out.masked_fill_(expert_of_row[:, None] < 0, 0)


def swiglu(hidden: Hidden, row_weights: Tensor, out: Tensor, used: Tensor | None = None) -> None:
    gate, up = (part.float() for part in gate_and_up(hidden))
    out.copy_(gate * gate.sigmoid() * up * row_weights[:, None])


def swiglu_fp8(hidden: Hidden, row_weights: Tensor, out: Operand, rule: str, used: Tensor | None) -> None:
    activations = empty_activations(hidden).float()
    swiglu(hidden, row_weights, activations)
    cast_fp8(activations, out, None, backend="reference", rule=rule)


def swiglu_backward(
    grad: Tensor,
    hidden: Hidden,
    row_weights: Tensor,
    grad_hidden: Hidden,
    out: Tensor | None,
    used: Tensor | None = None,
) -> Tensor:
    gate, up = (part.float() for part in gate_and_up(hidden))
    sigmoid, weighted = gate.sigmoid(), grad * row_weights[:, None]
    silu = gate * sigmoid
    grad_gate, grad_up = gate_and_up(grad_hidden)
    grad_gate.copy_(weighted * up * (sigmoid + silu * (1 - sigmoid)))
    grad_up.copy_(weighted * silu)
    if out is not None:
        out.copy_(silu * up * row_weights[:, None])
    return (grad * (silu * up)).sum(1)


swiglu_backward_fp8 = functools.partial(two_passes.swiglu_backward_fp8, "reference")
