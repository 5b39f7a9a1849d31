"""Return the gradients of served features to their owners: the adjoint of problem 65.

Cut `grad_output`, in float32, into W runs by `counts_sent`. Run i goes to rank `(r + i) % W` of `group`. What
arrives has W runs, sized by `counts_received`, with run i from rank `(r + i) % W`. Its row j is added to row
`seed_inverse_ids[j]` of the result, which has `seed_size` rows and starts as zeros. Ids repeat.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._tables import draw_counts, send_rotated


def reference(
    grad_output: Tensor,
    seed_inverse_ids: Tensor,
    seed_size: int,
    counts_sent: list[int],
    counts_received: list[int],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    rows = send_rotated(Link(group), grad_output, counts_sent, counts_received)
    return rows.new_zeros(seed_size, rows.shape[1]).index_add_(0, seed_inverse_ids, rows)


def inputs(draw: Draw) -> tuple[Any, ...]:
    width, ids = draw.pick(tiny=(21, 40), realistic=(256, 2**17))
    leaving, arriving = draw_counts(draw, ids // draw.ranks)
    gradient = draw.normal(sum(leaving), width, dtype=torch.float32)
    return gradient, draw.integers(ids // 2, sum(arriving)), ids // 2, leaving, arriving, None
