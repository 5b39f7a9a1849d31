"""Move tokens to their experts and back, with no host synchronization and no atomics.

T tokens each fill k slots. A slot is a position in the flattened (T, k) routing table; a row is its
position once the slots are sorted by expert.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    slot_of_row: Tensor  # (T * k,)
    row_of_slot: Tensor  # (T, k)
    unrouted: Tensor  # (T, k), true for slots without an expert
    offs: Tensor  # (E,) group ends; unrouted slots come after the last


def sort_by_expert(expert_ids: Tensor, num_experts: int) -> Routing:
    unrouted = (expert_ids < 0) | (expert_ids >= num_experts)
    # int32 keys halve the passes of the radix sort.
    keys = expert_ids.masked_fill(unrouted, num_experts).flatten().int()
    sorted_keys, slot_of_row = keys.sort(stable=True)
    row_of_slot = slot_of_row.int().argsort().view(expert_ids.shape)
    experts = torch.arange(num_experts, dtype=torch.int32, device=keys.device)
    offs = torch.searchsorted(sorted_keys, experts, right=True, out_int32=True)
    return Routing(slot_of_row, row_of_slot, unrouted, offs)


def dispatch(tokens: Tensor, routing: Routing) -> Tensor:
    """(T, H) -> (T * k, H), sorted by expert."""
    return _TokensToRows.apply(tokens, routing.slot_of_row, routing.row_of_slot)


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """(T * k, H) -> (T, H): each token's rows, weighted by `weights` (T, k) and summed."""
    slots = _RowsToSlots.apply(rows, routing.slot_of_row, routing.row_of_slot)
    weights = weights.masked_fill(routing.unrouted, 0)
    return (slots * weights.unsqueeze(-1)).sum(dim=1)


def _gather_slots(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    return rows.index_select(0, row_of_slot.flatten()).view(*row_of_slot.shape, rows.shape[1])


# Autograd differentiates a gather with a scatter-add, which is atomic or slow. The inverse permutation
# is known here, so each of these two gathers is differentiated by a gather.


class _TokensToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot)
        return tokens.index_select(0, slot_of_row // row_of_slot.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor, None, None]:
        (row_of_slot,) = ctx.saved_tensors
        return _gather_slots(grad_rows, row_of_slot).sum(dim=1), None, None


class _RowsToSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slot_of_row: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_row)
        return _gather_slots(rows, row_of_slot)

    @staticmethod
    def backward(ctx: Any, grad_slots: Tensor) -> tuple[Tensor, None, None]:
        (slot_of_row,) = ctx.saved_tensors
        return grad_slots.flatten(0, 1).index_select(0, slot_of_row), None, None
