"""The kernels in plain PyTorch. `Kernels` describes each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.moe.activations import FUNCTIONS, Activation, gated, split
from narrowgauge.moe.kernels import Order, Preact
from narrowgauge.quant.blockwise.cast import cast_fp8


def sort_slots(expert_ids: Tensor, out: Order) -> None:
    ids, experts = expert_ids.flatten(), out.offs.shape[0]
    keys, slot_of_row = ids.clamp(-1, experts).remainder(experts + 1).int().sort(stable=True)
    out.slot_of_row.copy_(slot_of_row)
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


def gather_rows(x: Tensor, index: Tensor, out: Tensor, used: Tensor | None = None) -> None:
    out.copy_(x[index])


def gather_blockwise(x: Operand, index: Tensor, out: Operand, used: Tensor | None = None) -> None:
    out.data.view(torch.uint8).copy_(x.data.view(torch.uint8)[:, :, index])
    out.scale.copy_(x.scale[:, :, index])


def scatter_rows(x: Tensor, targets: Tensor, out: Tensor) -> None:
    is_used = targets < len(out)
    out[targets[is_used]] = x[is_used]


def sum_rows(
    terms: Sequence[Tensor],
    index: Tensor,
    out: Tensor,
    row_weights: Tensor | None = None,
    used: Tensor | None = None,
) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    for rows in (index if used is None else index.where(index < used, -1)).unbind(1):
        for term in terms:
            values = term[rows] if row_weights is None else term[rows] * row_weights[rows, None]
            total += values.masked_fill(rows[:, None] < 0, 0)
    out.copy_(total)


def clear_rows(expert_of_row: Tensor, out: Tensor) -> None:
    out.masked_fill_(expert_of_row[:, None] < 0, 0)


def clear_tail(out: Tensor, used: Tensor | None) -> None:
    row = torch.arange(out.shape[0], device=out.device)
    out.masked_fill_(row[:, None] >= (0 if used is None else used), 0)


def activate(
    preact: Preact, row_weights: Tensor, activation: Activation, out: Operand, rule: str, used: Tensor | None
) -> None:
    f, u, _, _ = _factors(preact, activation)
    if out.is_blockwise:
        cast_fp8(f * u * row_weights[:, None], out, None, backend="reference", rule=rule)
    else:
        out.data.copy_(f * u * row_weights[:, None])


def activate_backward(
    grad: Tensor,
    preact: Preact,
    row_weights: Tensor,
    activation: Activation,
    dpreact: Preact,
    act: Tensor | None,
    weight_terms: Tensor,
    used: Tensor | None,
) -> None:
    (f, u, slope, by_up), weighted = _factors(preact, activation), grad * row_weights[:, None]
    dgate, dup = split(activation, dpreact)
    dgate.copy_(weighted * u * slope)
    if dup is not None:
        dup.copy_(weighted * by_up)
    if act is not None:
        act.copy_(f * u * row_weights[:, None])
    _as_terms((grad * (f * u)).sum(1), weight_terms[: ceil_div(grad.shape[1], BLOCK)])


def bias_backward(
    dy: Operand,
    row_weights: Tensor,
    bias: Tensor,
    blocks: RowBlocks,
    block_sums: Tensor,
    weight_terms: Tensor,
) -> None:
    values = (
        (dy.data.float() * dy.scale[..., None])[:, 0].transpose(0, 1).flatten(1)
        if dy.is_blockwise
        else dy.data
    )
    values, totals = values[:, : bias.shape[1]].float(), torch.zeros_like(row_weights)
    block_sums.zero_()
    for group, (rows, span) in enumerate(zip(blocks.row_slices(), blocks.block_slices(), strict=True)):
        totals[rows] = (values[rows] * bias[group]).sum(1)
        block_sums[span][:1] = (values[rows] * row_weights[rows, None]).sum(0)
    _as_terms(totals, weight_terms)


def add_terms(terms: Tensor, out: Tensor) -> None:
    torch.sum(terms, 0, out=out)


def _factors(preact: Preact, activation: Activation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gate, up = split(activation, [part.float() for part in preact])
    return gated(
        gate, up, FUNCTIONS[activation.function], activation.limit, activation.alpha, activation.up_offset
    )


def _as_terms(totals: Tensor, terms: Tensor) -> None:
    terms.zero_()[:1] = totals
