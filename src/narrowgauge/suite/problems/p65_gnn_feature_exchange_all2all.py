"""Serve the features that other ranks have asked for.

Take the rows `local_features[seed_inverse_ids]`, in bfloat16, and cut them into W runs by `counts_received`.
Run i goes to rank `(r + i) % W` of `group`. The result has W runs, sized by `counts_sent`, and its run i
comes from rank `(r + i) % W`. The lists are named after an earlier exchange of requests, so they seem
swapped.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._tables import draw_counts, send_rotated

RULES = Rules(tolerances={0: 0.0})


def reference(
    local_features: Tensor,
    seed_inverse_ids: Tensor,
    counts_sent: list[int],
    counts_received: list[int],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return send_rotated(Link(group), local_features[seed_inverse_ids], counts_received, counts_sent)


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, width, ids = draw.pick(tiny=(50, 20, 40), realistic=(2**20, 256, 2**17))
    leaving, arriving = draw_counts(draw, ids // draw.ranks)
    return draw.normal(rows, width), draw.integers(rows, sum(leaving)), arriving, leaving, None
