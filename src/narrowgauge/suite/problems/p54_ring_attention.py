"""Attention over a sequence that is sharded, with no rank ever holding all its keys.

q, k and v are (B, S, heads, D) in bfloat16, and the ranks of `group` hold consecutive pieces of the sequence.
For each batch entry and head, the result is this rank's rows of `softmax(c * q @ k.T) @ v` over the whole
sequence. c is `softmax_scale`, or `D ** -0.5` for None. Under `causal`, a position sees only those up to
itself.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ring import Ring, draw_sizes

# The reference is in float32, but the probabilities and each block's result may be rounded to bfloat16.
RULES = Rules(tolerances={0: 0.01})


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return Ring(Link(group), softmax_scale, causal).forward(q, k, v)[0]


def inputs(draw: Draw) -> tuple[Any, ...]:
    return *(draw.normal(*draw_sizes(draw)) for _ in range(3)), None, True, None
