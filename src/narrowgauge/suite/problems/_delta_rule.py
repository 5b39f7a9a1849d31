"""The delta rule, which both problems of linear attention run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.problems._link import wide

# Takes q, k and v as (B, S, heads, width), the decays as (B, S, heads, K or 1), and beta as (B, S, heads).
Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def recur(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    state, results = q.new_zeros(len(q), *q.shape[2:], v.shape[3]), []
    for t in range(q.shape[1]):
        state, key = state * decay[:, t, ..., None], k[:, t, ..., None]
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (key * state).sum(2)))[:, :, None]
        results.append((q[:, t, ..., None] * state).sum(2))
    return torch.stack(results, 1).to(v.dtype)


def normalize(q: Tensor, k: Tensor, least: float) -> tuple[Tensor, Tensor]:
    q, k = (functional.normalize(wide(x), dim=3, eps=least) for x in (q, k))
    return q * q.shape[3] ** -0.5, k
