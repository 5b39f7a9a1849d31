"""Which passes top-k and top-p filtering take, and what the ranks exchange between them.

Equal logits are kept or dropped together, so any filter comes down to one threshold for each token.
"""

import math

import torch
from torch import Tensor

from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.comm.ops import Where, dense
from narrowgauge.vocab.passes import DIGIT_BITS, PIVOTS, Softmax, passes

# The local top-k takes an iteration for each entry, and all ranks' candidates must fit in registers.
_MAX_LOCAL_TOP_K = 512
_MAX_CANDIDATES = 4096


def log_probs(
    logits: Tensor, target: Tensor, top_k: int, top_p: float, where: Where
) -> tuple[Tensor, Tensor]:
    """Also returns the `Softmax`. A `top_k` of zero keeps all."""
    run, first, width = passes(where.backend), first_column(logits, where), logits.shape[-1]
    top_k = top_k if top_k < width * where.ranks else 0
    if 0 < top_k <= min(_MAX_LOCAL_TOP_K, _MAX_CANDIDATES // where.ranks):
        stats, fault = _gather(run.local_top_k(logits, target, first, top_k), where)
        return run.merge(stats, fault, target, width, None, top_k, top_p)

    def normalize(threshold: Tensor | None) -> tuple[Tensor, Tensor]:
        stats, fault = _gather(run.local_max_sum(logits, target, first, threshold), where)
        return run.merge(stats, fault, target, width, threshold, 0, 1.0)

    threshold = _radix_select(logits, None, top_k, where) if top_k else None
    if top_p < 1:
        softmax = Softmax(*normalize(threshold)[1])
        # The maximum adds 1 to a histogram, so a goal of a half keeps it and nothing else.
        goal = (softmax.log_sum.double().exp() * top_p).clamp(min=0.5)
        threshold = _radix_select(logits, softmax.row_max, goal[:, None], where).maximum(softmax.threshold)
    return normalize(threshold)


def first_column(logits: Tensor, where: Where) -> int:
    return 0 if where.ranks == 1 else find_member(where.group).rank * logits.shape[-1]


def _gather(own: Tensor, where: Where) -> tuple[Tensor, Tensor | None]:
    """All ranks' stats, and the fault word of their targets."""
    if where.ranks == 1:
        return own[None], None
    stats, member = dense(own[None], Call(gather_dim=0), where), find_member(where.group)
    symmetric = None if where.backend == "reference" else member.kernels(own.device, where.backend)
    fault = passes(where.backend).compare_targets(stats, symmetric.workspace.state if symmetric else None)
    if symmetric is None:
        member.pending.add(fault)
    return stats, fault


def _radix_select(logits: Tensor, row_max: Tensor | None, goal: Tensor | int, where: Where) -> Tensor:
    """For each token, the largest t whose cumulative histogram reaches `goal`, one digit at a time."""
    key = logits.new_zeros((math.prod(logits.shape[:-1]), 1), dtype=torch.int64)
    digits = torch.arange(1, PIVOTS + 1, device=logits.device)
    for shift in reversed(range(0, 8 * logits.itemsize, DIGIT_BITS)):
        pivots = _from_key(key.add(digits, alpha=2**shift), logits.dtype)
        histograms = passes(where.backend).histogram(logits, pivots, row_max)
        if where.ranks > 1:
            histograms = dense(histograms, Call(op="sum"), where)
        key.add_((histograms >= goal).sum(1, keepdim=True), alpha=2**shift)
    return _from_key(key[:, 0], logits.dtype)


def _from_key(key: Tensor, dtype: torch.dtype) -> Tensor:
    """A key is a bit pattern's index in ascending order. Returns float32; NaNs below -inf become -inf."""
    zero = 2 ** (8 * dtype.itemsize - 1)
    is_negative = key < zero
    bits = torch.where(is_negative, ~key, key - zero)
    number = bits.to(torch.int16 if dtype.itemsize == 2 else torch.int32).view(dtype).float()
    return number.masked_fill_(is_negative & number.isnan(), -math.inf)
