"""Send a sparse gradient's rows to the ranks that own them.

`idx` is (n,) in int64, and `value` is (n, ...) in bfloat16; n differs by rank. Rank r of the W in `group`
returns `(idx, value)` for all ranks' pairs whose `idx % W` is r, by source and then in their first order. Ids
stay global, and equal ones are not merged. `num_nodes` bounds the ids. A lone rank may return its arguments.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._tables import sort_by_owner

RULES = Rules(tolerances={1: 0.0}, passed_through=(0, 1))


def reference(
    idx: Tensor, value: Tensor, num_nodes: int, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    return deliver(Link(group), idx, value)


def deliver(link: Link, idx: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    order, leaving, arriving = sort_by_owner(link, idx % link.size)
    return link.send(idx[order], leaving, arriving), link.send(value[order], leaving, arriving)


def inputs(draw: Draw) -> tuple[Any, ...]:
    nodes, width, ids = draw.pick(tiny=(90, 20, 70), realistic=(2**20 * draw.ranks, 256, 2**17))
    ids += 16 * draw.rank
    return draw.integers(nodes, ids), draw.normal(ids, width), nodes, None
