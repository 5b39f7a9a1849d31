"""The logits exist only a chunk of tokens at a time, and are read once."""

import torch
from torch import Tensor

from narrowgauge.suite.problems.p25_importance_sampling_loss import reference, summarize
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels

_CHUNK = 2048


@torch.no_grad()
def solution(
    hidden_states: Tensor,
    weight: Tensor,
    labels: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    ignore_index: int = -100,
) -> tuple[Tensor | None, ...]:
    if not has_kernels(weight):
        return reference(hidden_states, weight, labels, old_logprobs, advantages, ignore_index)
    from narrowgauge.suite.solutions._reductions import log_probs

    lp = weight.new_empty(labels.numel(), dtype=torch.float32)
    flat = (hidden_states.reshape(-1, weight.shape[1]), labels.contiguous().view(-1), lp)
    for x, own_labels, out in zip(*(each.split(_CHUNK) for each in flat), strict=True):
        log_probs(x @ weight.T, own_labels, out)
    return summarize(Kernels(), lp.view(labels.shape), labels != ignore_index, old_logprobs, advantages)
