"""An all-to-all of unequal runs of rows.

`local_tensor` is (rows, H) in bfloat16. Its d-th run, of `input_split_sizes[d]` rows, goes to rank d of
`group`. The result joins what arrives by source, `output_split_sizes[j]` rows from rank j. Both are lists, in
which a count may be zero, or None for equal runs. A lone rank may return its argument.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link

RULES = Rules(tolerances={0: 0.0}, passed_through=(0,))


def reference(
    local_tensor: Tensor,
    input_split_sizes: list[int] | None = None,
    output_split_sizes: list[int] | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return Link(group).send(local_tensor, input_split_sizes, output_split_sizes)


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, hidden = draw.pick(tiny=(30, 20), realistic=(32768, 4096))

    def count(source: int, target: int) -> int:
        return 0 if source == target == 1 else rows // draw.ranks + (3 * source + 5 * target) % 7

    leaving = [count(draw.rank, peer) for peer in range(draw.ranks)]
    arriving = [count(peer, draw.rank) for peer in range(draw.ranks)]
    return draw.normal(sum(leaving), hidden), leaving, arriving, None
