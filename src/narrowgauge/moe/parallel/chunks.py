"""Cutting a rank's tokens into chunks. Each is routed by itself, into an equal share of the capacity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.core.operand import Operand
from narrowgauge.moe.routing import drop_excess
from narrowgauge.runtime.plans import opaque


def chunk_length(tokens: int, chunks: int) -> int:
    """In fours, so that every chunk's routing weights are aligned alike, and take the same kernel."""
    return tokens if chunks == 1 else round_up(ceil_div(tokens, chunks), 4)


def token_slices(tokens: int, chunks: int) -> list[slice]:
    """Equal runs, of which the last ones may be short or empty."""
    size = chunk_length(tokens, chunks)
    return [slice(min(index * size, tokens), min((index + 1) * size, tokens)) for index in range(chunks)]


def with_own_experts(expert_ids: Tensor, experts: int, chunks: int) -> Tensor:
    """Ids as if each chunk had experts of its own, which follow those of the chunk before."""
    if chunks == 1:
        return expert_ids
    tokens = expert_ids.shape[0]
    chunk = torch.arange(tokens, device=expert_ids.device) // torch.sym_max(chunk_length(tokens, chunks), 1)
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
    if chunks == 1:
        return whole
    length = whole.shape[0] // chunks
    return whole.narrow(0, index * length, length)


def own_rows(whole: Operand, index: int, chunks: int) -> Operand:
    """The same for a rowwise operand. A blockwise one holds all K-blocks of a chunk before the next's."""
    scale = own_run(whole.scale, index, chunks) if whole.is_blockwise else whole.scale
    return whole._replace(data=own_run(whole.data, index, chunks), scale=scale)


def concatenate(runs: Sequence[Tensor]) -> Tensor:
    """The inverse of `own_run`."""
    if len(runs) == 1:
        return runs[0]
    whole = runs[0].new_empty((len(runs) * runs[0].shape[0], *runs[0].shape[1:]))
    opaque(_concatenate_into, list(runs), whole)
    return whole


def _concatenate_into(runs: list[Tensor], out: Tensor) -> None:
    torch.cat(runs, out=out)
