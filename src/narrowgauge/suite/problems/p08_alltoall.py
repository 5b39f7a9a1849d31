"""Each of W ranks holds a bfloat16 tensor of shape (W, M, N), whose slice d is meant for rank d.

Rank r returns a tensor of the same shape and dtype, whose slice j is slice r of rank j's.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import swapped

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0})


def reference(tensor: Tensor) -> Tensor:
    return swapped(tensor)


def inputs(draw: Draw) -> tuple[Tensor]:
    return (draw.normal(draw.ranks, *draw.pick(tiny=(264, 40), realistic=(1024, 4096))),)
