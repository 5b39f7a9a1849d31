"""Kimi's delta attention, over a sequence that is sharded.

q, k and g are (B, S, heads, K), v is (B, S, heads, V) and `beta` is (B, S, heads). The ranks of `cp_group`
hold consecutive pieces, and share `a_log`, (heads,), and `dt_bias`, (heads * K,). All are bfloat16. q and k
are scaled to unit length, with lengths floored at 1e-12, and q then by `K ** -0.5`.

For each batch entry and head, a float32 state M of (K, V) starts at zero. Each token multiplies M's rows by
`exp(-5 * sigmoid(exp(a_log) * (g + dt_bias)))`, then adds `sigmoid(beta) * outer(k, v - k @ M)`, and then has
the output `q @ M`. A rank returns its own tokens' outputs, summed over `tp_group` unless that is None.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._delta_rule import Recurrence, normalize, recur
from narrowgauge.suite.problems._link import Link, wide


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    cp_group: dist.ProcessGroup | None = None,
    tp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    link = Link(cp_group)
    out = attend(recur, [link.join(x, 1) for x in (q, k, v, g, beta)], a_log, dt_bias)
    out = out.chunk(link.size, 1)[link.rank].contiguous()
    return out if tp_group is None else Link(tp_group).sum(out)


def attend(run: Recurrence, sequence: Sequence[Tensor], a_log: Tensor, dt_bias: Tensor) -> Tensor:
    q, k, v, g, beta = sequence
    decay = (-5 * (wide(a_log).exp()[:, None] * (g + wide(dt_bias).view(g.shape[2:]))).sigmoid()).exp()
    return run(*normalize(q, k, 1e-12), v, decay, wide(beta).sigmoid())


def inputs(draw: Draw) -> tuple[Any, ...]:
    size = 2 if draw.ranks % 2 == 0 and draw.ranks >= 4 else 1
    tokens, heads, keys, values = draw.pick(
        tiny=(5, draw.ranks // size, 12, 10), realistic=(4096, 32, 128, 128)
    )
    q, k, g = (draw.normal(1, tokens, heads, keys) for _ in range(3))
    a_log, dt_bias = (
        draw.normal(size, width, scale=0.1, shared=True)[draw.rank % size] for width in (heads, heads * keys)
    )
    grid = draw.grid(size)
    v, beta = draw.normal(1, tokens, heads, values), draw.normal(1, tokens, heads)
    # The decay is slow, so that the state outlasts a rank's piece.
    g -= draw.pick(tiny=6, realistic=10)
    return q, k, v, g, beta, a_log, dt_bias, grid.outer, grid.inner if size > 1 else None
