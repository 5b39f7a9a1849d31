"""Each of W ranks holds a tensor of shape (M, N). Every rank returns all of them, stacked in rank order:
(W, M, N), in the same dtype. They are bfloat16.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import stacked

# Nothing is computed, so nothing may round.
RULES = Rules(tolerances={0: 0.0})


def reference(tensor: Tensor) -> Tensor:
    return stacked(tensor)


def inputs(draw: Draw) -> tuple[Tensor]:
    return (draw.normal(*draw.pick(tiny=(264, 40), realistic=(2048, 4096))),)
