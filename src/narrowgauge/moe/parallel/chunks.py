"""Cutting a rank's tokens into chunks. Each is routed by itself, into an equal share of the capacity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.moe.routing import drop_excess


def token_slices(tokens: int, chunks: int) -> list[slice]:
    """Equal runs, of which the last ones may be short or empty."""
    size = ceil_div(tokens, chunks)
    return [slice(min(index * size, tokens), min((index + 1) * size, tokens)) for index in range(chunks)]


def with_own_experts(expert_ids: Tensor, experts: int, chunks: int) -> Tensor:
    """Ids as if each chunk had experts of its own, which follow those of the chunk before."""
    if chunks == 1:
        return expert_ids
    tokens = expert_ids.shape[0]
    chunk = torch.arange(tokens, device=expert_ids.device) // torch.sym_max(ceil_div(tokens, chunks), 1)
    return (expert_ids + experts * chunk[:, None]).where((expert_ids >= 0) & (expert_ids < experts), -1)


def drop_excess_of_chunks(
    expert_ids: Tensor, experts: int, expert_capacity: int | None, chunks: int
) -> tuple[Tensor, Tensor]:
    """`drop_excess`, with a share of `expert_capacity` for each chunk."""
    if chunks == 1 or expert_capacity is None:
        return drop_excess(expert_ids, experts, expert_capacity)
    own = with_own_experts(expert_ids, experts, chunks)
    kept, dropped = drop_excess(own, chunks * experts, ceil_div(expert_capacity, chunks))
    return expert_ids.where(kept == own, -1), dropped


def own_run(whole: Tensor, index: int, chunks: int) -> Tensor:
    """One chunk's part of a tensor that holds each chunk's in turn."""
    length = whole.shape[0] // chunks
    return whole if chunks == 1 else whole.narrow(0, index * length, length)


def concatenate(runs: Sequence[Tensor]) -> Tensor:
    """The inverse."""
    return runs[0] if len(runs) == 1 else torch.cat(list(runs))
