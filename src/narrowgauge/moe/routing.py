"""Sorting tokens by expert, on the device.

T tokens each fill k slots. A slot is a position in the flattened (T, k) routing table; a row is its position
once the slots are sorted by expert. Slots without an expert sort into the tail, past the last offset.
For three experts:

    expert_ids      [[2, 0], [0, -1], [2, 1]]
    offs            [2, 3, 5]
    row_of_slot     [[3, 0], [1, 5], [4, 2]]
    slot_of_row     [1, 2, 5, 0, 4, 3]
    token_of_row    [0, 1, 2, 0, 2, 1]
"""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_device, check_integer, check_shape, check_tensor
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.moe.kernels import Order, kernels
from narrowgauge.runtime.op import SHAPES_ONLY, operation


class Sizes(NamedTuple):
    """Of a dispatch across ranks, and equal on all of them."""

    experts: int  # of the whole group
    capacity: int
    is_static: bool  # no rank sends another more than its equal share of the capacity
    is_padded: bool  # each expert's rows start at its equal share of the capacity


def check_slots(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, experts: int) -> None:
    check_tensor("expert_ids", expert_ids, [torch.int32, torch.int64])
    check_shape("expert_ids", expert_ids, T=x.shape[0], k=None)
    check_device("expert_ids", expert_ids, x.device)
    check_tensor("expert_weights", expert_weights)
    check_shape("expert_weights", expert_weights, T=x.shape[0], k=expert_ids.shape[1])
    check_device("expert_weights", expert_weights, x.device)
    if expert_ids.numel() + BLOCK * experts > MAX_ROWS:
        raise ValueError(
            f"T * k + 128 * E must be at most {MAX_ROWS}; "
            f"got (T, k) = {tuple(expert_ids.shape)}, E = {experts}"
        )


def check_ids(expert_ids: Tensor, experts: int) -> None:
    """Only on the CPU, where reading them waits for nothing."""
    if expert_ids.is_cpu and (bad := expert_ids[(expert_ids < -1) | (expert_ids > experts)]).numel():
        raise ValueError(
            f"expert_ids must be from 0 to {experts - 1}, or -1 or {experts} for no expert; "
            f"got {bad[0].item()}"
        )


def check_capacities(capacity: int | None, expert_capacity: int | None) -> None:
    for name, value in (("capacity", capacity), ("expert_capacity", expert_capacity)):
        if value is not None:
            check_integer(name, value, 1)
    if capacity is not None and expert_capacity is not None:
        raise ValueError("expert_capacity fixes the capacity, so give only one of them; got both")


def check_top_k(top_k: object, experts: int) -> None:
    if isinstance(top_k, bool) or not isinstance(top_k, int) or not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the {experts} experts; got {top_k!r}")


def sort_slots(expert_ids: Tensor, experts: int) -> Order:
    """Each expert's tokens stay in their order."""
    return _sort(_Ids(expert_ids), _Options(experts, choose_backend(expert_ids.device)))


def drop_excess(expert_ids: Tensor, experts: int, expert_capacity: int | None) -> tuple[Tensor, Tensor]:
    """Each expert keeps its first slots, in the order of the tokens. Also returns how many others had it."""
    if expert_capacity is None:
        return expert_ids, expert_ids.new_zeros((), dtype=torch.int64)
    order = sort_slots(expert_ids, experts)
    starts = torch.nn.functional.pad(order.offs, (1, 0))[expert_ids.clamp(0, experts)]
    is_excess = (order.row_of_slot - starts >= expert_capacity) & (expert_ids >= 0) & (expert_ids < experts)
    return expert_ids.masked_fill(is_excess, -1), is_excess.sum()


class _Ids(NamedTuple):
    expert_ids: Tensor


class _Options(NamedTuple):
    experts: int
    backend: str


@operation("sort_by_expert")
def _sort(inputs: _Ids, options: _Options) -> Order:
    ids = inputs.expert_ids
    if options.backend != SHAPES_ONLY:
        check_ids(ids, options.experts)
    indices = (ids.new_empty(shape, dtype=torch.int64) for shape in (ids.shape, ids.numel(), ids.numel()))
    order = Order(ids.new_empty(options.experts, dtype=torch.int32), *indices)
    kernels(options.backend).sort_slots(ids, order)
    return order
