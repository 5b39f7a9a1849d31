"""The gradients of problem 54 over `cp_group`, averaged over `dp_group` unless that is None.

`softmax_lse` is (B, heads, S) in float32, and the other tensors are (B, S, heads, D) in bfloat16. `out` and
`softmax_lse` are the forward pass's, over the whole sequence. There,
`P[i, j] = exp(c * q[i] . k[j] - lse[i])`, or 0 where `causal` hides j, and
`dS[i, j] = P[i, j] * dout[i] . (v[j] - out[i])`. A rank returns its own rows of
`(c * dS @ k, c * dS.T @ q, P.T @ dout)`.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ring import Ring, draw_sizes, pairs

# The reference is in float32, but P, dS and each block's terms may be rounded to bfloat16.
RULES = Rules(tolerances=dict.fromkeys(range(3), 0.015))


def reference(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    cp_group: dist.ProcessGroup | None = None,
    dp_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, ...]:
    gradients = Ring(Link(cp_group), softmax_scale, causal).backward(dout, q, k, v, out, softmax_lse)
    return tuple(g if dp_group is None else Link(dp_group).sum(g) / dp_group.size() for g in gradients)


def inputs(draw: Draw) -> tuple[Any, ...]:
    dout, q, k, v = (draw.normal(*draw_sizes(draw)) for _ in range(4))
    grid = draw.grid(draw.ranks // pairs(draw))
    out, lse = Ring(Link(grid.inner), None, True).forward(q, k, v)
    return dout, q, k, v, out.contiguous(), lse, None, True, grid.inner, grid.outer
