"""Sorting tokens by expert, on the device.

T tokens each fill k slots. A slot is a position in the flattened (T, k) routing table; a row is its position
once the slots are sorted by expert. Slots without an expert sort into the tail, past the last offset.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_device, check_integer, check_shape, check_tensor
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.core.replay import replayable
from narrowgauge.core.tracing import is_observed
from narrowgauge.moe.kernels import Order, kernels


class Routing(NamedTuple):
    row_weights: Tensor  # (T * k,) float32, and zero in the tail
    token_of_row: Tensor  # (T * k,)
    row_of_slot: Tensor  # (T, k)
    offs: Tensor  # (E,)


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


def route(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> Routing:
    """Differentiable in the weights. Each expert's tokens stay in their order."""
    slot_of_row, in_tail, token_of_row, row_of_slot, offs = sort_slots(expert_ids, experts)
    row_weights = _Permute.apply(expert_weights.float().flatten(), slot_of_row, row_of_slot.flatten())
    return Routing(row_weights.masked_fill(in_tail, 0), token_of_row, row_of_slot, offs)


def sort_slots(expert_ids: Tensor, experts: int) -> Order:
    sort = _sort_op if is_observed(expert_ids) else _sort
    return Order(*sort(expert_ids, experts, choose_backend(expert_ids.device)))


def drop_excess(expert_ids: Tensor, experts: int, expert_capacity: int | None) -> tuple[Tensor, Tensor]:
    """Each expert keeps its first slots, in the order of the tokens. Also returns how many others had it."""
    if expert_capacity is None:
        return expert_ids, expert_ids.new_zeros((), dtype=torch.int64)
    order = sort_slots(expert_ids, experts)
    starts = torch.nn.functional.pad(order.offs, (1, 0))[expert_ids.clamp(0, experts)]
    is_excess = (order.row_of_slot - starts >= expert_capacity) & (expert_ids >= 0) & (expert_ids < experts)
    return expert_ids.masked_fill(is_excess, -1), is_excess.sum()


class _Permute(torch.autograd.Function):
    """The inverse is known, so the gradient is a gather too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return values.gather(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.gather(0, *ctx.saved_tensors), None, None


def _sort(expert_ids: Tensor, experts: int, backend: str) -> list[Tensor]:
    check_ids(expert_ids, experts)
    return _replayed_sort(expert_ids, experts, backend)


@replayable
def _replayed_sort(expert_ids: Tensor, experts: int, backend: str) -> list[Tensor]:
    order = _empty_order(expert_ids, experts)
    kernels(backend).sort_slots(expert_ids, Order(*order))
    return order


def _empty_order(expert_ids: Tensor, experts: int, *_: str) -> list[Tensor]:
    rows = (expert_ids.numel(),)
    shapes = (rows, rows, rows, expert_ids.shape, (experts,))
    dtypes = (torch.int64, torch.bool, torch.int64, torch.int64, torch.int32)
    return [expert_ids.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


_sort_op = torch.library.custom_op("narrowgauge::sort_by_expert", _sort, mutates_args=())
_sort_op.register_fake(_empty_order)
