"""Assigning each of a few experts' rows to the first tokens that choose it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import next_power_of_two
from narrowgauge.runtime.launch import Launch, launch

_TILE_ELEMENTS = 4096


class ExpertRows(NamedTuple):
    tokens: Tensor  # (E * capacity,): each row's token; a spare row repeats the first token
    weights: Tensor  # (E * capacity,) float32; a spare row's is not written
    of_token: Tensor  # (T, E): each token's row with each expert, or -1


@triton.jit(do_not_specialize=["tokens", "capacity"])
def fill_expert_rows(
    logits: tl.tensor,
    token_of_row: tl.tensor,
    weight_of_row: tl.tensor,
    row_of_token: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """A program walks all tokens for one expert."""
    own, expert = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)[None, :]
    taken = 0
    for first in range(0, tokens, BLOCK_TOKENS):
        token = first + tl.arange(0, BLOCK_TOKENS).to(tl.int64)
        mask = token < tokens
        values = tl.load(logits + token[:, None] * EXPERTS + expert, mask[:, None] & (expert < EXPERTS), 0.0)
        values = tl.where(expert < EXPERTS, values.to(tl.float32), -float("inf"))
        ours = tl.sum(tl.where(expert == own, values, 0.0), 1)
        is_ahead = (values > ours[:, None]) | ((values == ours[:, None]) & (expert < own))
        is_chosen = mask & (tl.sum(is_ahead.to(tl.int32), 1) < K)
        position = taken + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        taken += tl.sum(is_chosen.to(tl.int32))

        largest = tl.max(values, 1)
        weight = tl.exp(ours - largest) / tl.sum(tl.exp(values - largest[:, None]), 1)
        row, is_kept = own.to(tl.int64) * capacity + position, is_chosen & (position < capacity)
        tl.store(token_of_row + row, token, is_kept)
        tl.store(weight_of_row + row, weight, is_kept)
        tl.store(row_of_token + token * EXPERTS + own, tl.where(is_kept, row, -1), mask)


def assign_rows(logits: Tensor, top_k: int, capacity: int) -> ExpertRows:
    tokens, experts = logits.shape
    assigned = ExpertRows(
        logits.new_zeros(experts * capacity, dtype=torch.int64),
        logits.new_empty(experts * capacity, dtype=torch.float32),
        logits.new_empty((tokens, experts), dtype=torch.int64),
    )
    width = next_power_of_two(experts)
    arguments = (logits.contiguous(), *assigned, tokens, capacity)
    constants = (experts, top_k, max(_TILE_ELEMENTS // width, 1), width)
    launch(logits.device, Launch(fill_expert_rows, experts, arguments, constants, warps=16, stages=1))
    return assigned
