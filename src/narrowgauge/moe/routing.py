"""Sorting tokens by expert, on the device.

T tokens each fill k slots. A slot is a position in the flattened (T, k) routing table; a row is its position
once the slots are sorted by expert. Slots without an expert sort into the tail, past the last offset.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.tracing import is_observed


class Routing(NamedTuple):
    row_weights: Tensor  # (T * k,) float32, and zero in the tail
    token_of_row: Tensor  # (T * k,)
    row_of_slot: Tensor  # (T, k)
    offs: Tensor  # (E,)


def check_top_k(top_k: object, experts: int) -> None:
    if not isinstance(top_k, int) or not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the {experts} experts; got {top_k!r}")


def route(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> Routing:
    """Differentiable in the weights. Each expert's tokens stay in their order."""
    sort = _sort_op if is_observed(expert_ids) else _sort
    slot_of_row, in_tail, token_of_row, row_of_slot, offs = sort(expert_ids, experts)
    row_weights = _Permute.apply(expert_weights.float().flatten(), slot_of_row, row_of_slot.flatten())
    return Routing(row_weights.masked_fill(in_tail, 0), token_of_row, row_of_slot, offs)


class _Permute(torch.autograd.Function):
    """The inverse is known, so the gradient is a gather too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return values.gather(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.gather(0, *ctx.saved_tensors), None, None


def _sort(expert_ids: Tensor, experts: int) -> list[Tensor]:
    ids = expert_ids.flatten()
    if ids.is_cpu and (bad := ids[(ids < -1) | (ids > experts)]).numel():
        raise ValueError(
            f"expert_ids must be from 0 to {experts - 1}, or -1 or {experts} for no expert; "
            f"got {bad[0].item()}"
        )
    # Narrow keys save passes of the radix sort.
    keys = ids.clamp(-1, experts).remainder(experts + 1).to(torch.int16 if experts < 2**15 else torch.int32)
    keys, slot_of_row = keys.sort(stable=True)
    # A scatter would be slow in torch's deterministic mode.
    row_of_slot = slot_of_row.int().argsort().view(expert_ids.shape)
    expert = torch.arange(experts, dtype=keys.dtype, device=ids.device)
    offs = torch.searchsorted(keys, expert, right=True, out_int32=True)
    return [slot_of_row, keys == experts, slot_of_row // max(expert_ids.shape[1], 1), row_of_slot, offs]


_sort_op = torch.library.custom_op("narrowgauge::sort_by_expert", _sort, mutates_args=())


@_sort_op.register_fake
def _(expert_ids: Tensor, experts: int) -> list[Tensor]:
    rows = (expert_ids.numel(),)
    shapes = (rows, rows, rows, expert_ids.shape, (experts,))
    dtypes = (torch.int64, torch.bool, torch.int64, torch.int64, torch.int32)
    return [expert_ids.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
