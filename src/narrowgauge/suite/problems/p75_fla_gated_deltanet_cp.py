"""Gated DeltaNet, over a sequence that is sharded.

q and k are (B, S, Hq, K), v is (B, S, Hv, V), and `gate` and `beta` are (B, S, Hv). The W ranks of `group`
hold consecutive pieces. W divides Hq, and value head a uses the query and key head `a // (Hv / Hq)`. `a_log`
and `dt_bias` are (Hv / W,): on rank r, those of the r-th run of heads. All are bfloat16. q and k are scaled
to unit length, with lengths floored at 1e-6, and q then by `K ** -0.5`.

For each batch entry and head, a float32 state M of (K, V) starts at zero. Each token multiplies M by
`exp(-exp(a_log) * softplus(gate + dt_bias))`, then adds `beta * outer(k, v - k @ M)`, and then has the output
`q @ M`. A rank returns its own tokens' outputs, in v's shape.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._delta_rule import Recurrence, normalize, recur
from narrowgauge.suite.problems._link import Link, wide


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return attend(Link(group), recur, (q, k, v, gate, beta), a_log, dt_bias)


def attend(link: Link, run: Recurrence, sequence: Sequence[Tensor], a_log: Tensor, dt_bias: Tensor) -> Tensor:
    q, k, v, gate, beta = (link.swap(x, 2, 1) for x in sequence)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in normalize(q, k, 1e-6))
    decay = (-wide(a_log).exp() * functional.softplus(wide(gate) + dt_bias)).exp()
    return link.swap(run(q, k, v, decay[..., None], wide(beta)), 1, 2)


def inputs(draw: Draw) -> tuple[Any, ...]:
    tokens, own, keys, values = draw.pick(tiny=(5, 1, 12, 10), realistic=(4096, 16 // draw.ranks, 128, 128))
    heads = 2 * own * draw.ranks
    q, k = (draw.normal(1, tokens, heads // 2, keys) for _ in range(2))
    # The decay is slow, so that the state outlasts a rank's piece.
    gate = draw.normal(1, tokens, heads) - draw.pick(tiny=5, realistic=9)
    beta = draw.normal(1, tokens, heads).sigmoid()
    v = draw.normal(1, tokens, heads, values)
    a_log, dt_bias = (draw.normal(2 * own, scale=0.3) for _ in range(2))
    return q, k, v, gate, beta, a_log, dt_bias, None
