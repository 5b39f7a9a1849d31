"""A policy-gradient loss with importance ratios, over tokens that are sharded.

`hidden_states` is (..., H), and `weight`, (V, H), is the whole vocabulary's. `labels`, in int64,
`old_logprobs` and `advantages` have the leading shape. Floating-point arguments are bfloat16. A token is
valid unless its label is `ignore_index`, and N counts the valid tokens of all ranks, but is at least 1. For a
valid token, `lp = log_softmax(h @ weight.T)[label]`, `d = clamp(lp - old, -20, 20)`, `ratio = exp(d)`, and
its loss is `-ratio * advantage`. With sums and extremes over all ranks' valid tokens, a rank returns:

0. The sum of the losses over N, 0-d in float32. No gradient is asked for.
1. None.
2. lp, and 3. the losses: its own, zero where ignored, in the labels' shape and in bfloat16.
4. In float32: `[sum(ratio) / N, min(ratio), max(ratio), sum(ratio - d - 1) / N, -sum(lp) / N]`.
"""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link, wide

# The logits may be rounded to bfloat16, which moves each ratio by a percent or two.
RULES = Rules(tolerances={0: 0.02, 4: 0.02})


@torch.no_grad()
def reference(
    hidden_states: Tensor,
    weight: Tensor,
    labels: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    ignore_index: int = -100,
) -> tuple[Tensor | None, ...]:
    lp = _log_probs(hidden_states, weight, labels.where(labels != ignore_index, 0))
    return summarize(Link(), lp, labels != ignore_index, old_logprobs, advantages)


def _log_probs(hidden_states: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return (hidden_states @ weight.T).log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def summarize(
    link: Link, lp: Tensor, is_valid: Tensor, old: Tensor, advantages: Tensor
) -> tuple[Tensor | None, ...]:
    change = (wide(lp) - old).clamp(-20, 20)
    ratio = change.exp()
    terms = torch.stack([is_valid, -ratio * advantages, ratio, ratio - change - 1, -lp]).where(is_valid, 0)
    extremes = torch.stack([-ratio, ratio]).where(is_valid, -torch.inf).flatten(1).amax(1)
    everyone = link.stack(torch.cat([terms.flatten(1).sum(1), extremes]))
    sums = everyone[:, :5].sum(0)
    negated_least, most = everyone[:, 5:].amax(0)
    loss, mean, divergence, entropy = sums[1:] / sums[0].clamp(min=1)
    own = lp.where(is_valid, 0).to(old.dtype), terms[1].to(old.dtype)
    return loss, None, *own, torch.stack([mean, -negated_least, most, divergence, entropy])


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, hidden, vocabulary = draw.pick(tiny=(6, 40, 150), realistic=(4096, 4096, 128256))
    x = draw.normal(2, tokens, hidden)
    weight = draw.normal(vocabulary, hidden, scale=hidden**-0.5, shared=True)
    labels = draw.integers(vocabulary, 2, tokens)
    # The old policy is near this one, so no ratio is clamped.
    old = _log_probs(x, weight, labels) + draw.normal(2, tokens, scale=0.3)
    labels[:, ::5] = -100
    return x, weight, labels, old, 0.5 + draw.normal(2, tokens).abs(), -100
