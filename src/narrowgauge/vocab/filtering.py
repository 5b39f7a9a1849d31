"""Which passes a filter takes, and what the ranks exchange between them.

Equal logits share their fate, so any filter comes down to one floor for each token.
"""

import math

import torch
from torch import Tensor

from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.comm.ops import Where, dense
from narrowgauge.vocab.passes import DIGIT_BITS, PIVOTS, Softmax, passes

# A shortlist takes a step for each entry, and all ranks' lists must fit in registers.
_MAX_SHORTLIST = 512
_MAX_CANDIDATES = 4096


def log_probs(
    logits: Tensor, target: Tensor, top_k: int, top_p: float, where: Where
) -> tuple[Tensor, Tensor]:
    """Also returns the `Softmax`. A `top_k` of zero keeps all."""
    run, first, width = passes(where.backend), first_column(logits, where), logits.shape[-1]
    top_k = top_k if top_k < width * where.ranks else 0
    if 0 < top_k <= min(_MAX_SHORTLIST, _MAX_CANDIDATES // where.ranks):
        records, fault = _gather(run.shortlist(logits, target, first, top_k), where)
        return run.settle(records, fault, target, width, None, top_k, top_p)

    def normalize(floor: Tensor | None) -> tuple[Tensor, Tensor]:
        records, fault = _gather(run.summarize(logits, target, first, floor), where)
        return run.settle(records, fault, target, width, floor, 0, 1.0)

    floor = _search(logits, None, top_k, where) if top_k else None
    if top_p < 1:
        softmax = Softmax(*normalize(floor)[1])
        # The peak adds 1 to a tally, so a goal of a half keeps it and nothing else.
        goal = (softmax.log_total.double().exp() * top_p).clamp(min=0.5)
        floor = _search(logits, softmax.peak, goal[:, None], where).maximum(softmax.floor)
    return normalize(floor)


def first_column(logits: Tensor, where: Where) -> int:
    return 0 if where.ranks == 1 else find_member(where.group).rank * logits.shape[-1]


def _gather(own: Tensor, where: Where) -> tuple[Tensor, Tensor | None]:
    """All ranks' records, and the fault word of their targets."""
    if where.ranks == 1:
        return own[None], None
    records, member = dense(own[None], Call(gather_dim=0), where), find_member(where.group)
    symmetric = None if where.backend == "reference" else member.kernels(own.device, where.backend)
    fault = passes(where.backend).compare_targets(records, symmetric.workspace.state if symmetric else None)
    if symmetric is None:
        member.pending.add(fault)
    return records, fault


def _search(logits: Tensor, peak: Tensor | None, goal: Tensor | int, where: Where) -> Tensor:
    """For each token, the largest number whose tally reaches the goal, one digit of its place at a time."""
    place = logits.new_zeros((math.prod(logits.shape[:-1]), 1), dtype=torch.int64)
    digits = torch.arange(1, PIVOTS + 1, device=logits.device)
    for shift in reversed(range(0, 8 * logits.itemsize, DIGIT_BITS)):
        pivots = _number_at(place.add(digits, alpha=2**shift), logits.dtype)
        tallies = passes(where.backend).tally(logits, pivots, peak)
        if where.ranks > 1:
            tallies = dense(tallies, Call(op="sum"), where)
        place.add_((tallies >= goal).sum(1, keepdim=True), alpha=2**shift)
    return _number_at(place[:, 0], logits.dtype)


def _number_at(place: Tensor, dtype: torch.dtype) -> Tensor:
    """All the bit patterns of `dtype` in ascending order, as float32. The NaNs below -inf become -inf."""
    zero = 2 ** (8 * dtype.itemsize - 1)
    is_negative = place < zero
    bits = torch.where(is_negative, ~place, place - zero)
    number = bits.to(torch.int16 if dtype.itemsize == 2 else torch.int32).view(dtype).float()
    return number.masked_fill_(is_negative & number.isnan(), -math.inf)
