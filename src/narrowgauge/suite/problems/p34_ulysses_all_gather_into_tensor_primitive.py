"""Gather a sequence that is sharded. Each of the W ranks of `group` holds x, (B, S, heads, D), in bfloat16.

Every rank returns all of them, joined along dimension 1 in rank order: (B, W * S, heads, D). B is above 1, so
the ranks' parts interleave in memory. `group` is None for all ranks.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import joined

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0})


def reference(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    return joined(x, 1, group)


def inputs(draw: Draw) -> tuple[Tensor, None]:
    return draw.normal(*draw.pick(tiny=(3, 37, 6, 16), realistic=(4, 512, 32, 128))), None
