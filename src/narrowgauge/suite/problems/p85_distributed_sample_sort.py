"""Sort values that are sharded, and share them out evenly.

`local_shard` is one-dimensional, in float32, and of any length. Of all n values of the W ranks of `group`, in
ascending order, rank r returns the r-th run. It has `n // W` values, and one more if `r < n % W`. Many values
are equal, and none is NaN.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link

RULES = Rules(tolerances={0: 0.0})


def reference(local_shard: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    link = Link(group)
    return link.join_rows(local_shard).sort().values.tensor_split(link.size)[link.rank]


def inputs(draw: Draw) -> tuple[Any, ...]:
    length = draw.pick(tiny=70, realistic=2**24)
    # Rank 2 has nothing. The others' values overlap, but lean their own ways.
    count = 0 if draw.rank == 2 else length + 16 * draw.rank + (not draw.aligned)
    return (draw.integers(length // 2, count) - length // 8 * draw.rank).float(), None
