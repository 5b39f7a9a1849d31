"""Fetch rows of a sharded table, and project them.

With n = `ceil(num_total_nodes / W)`, rank r of `group` holds the table's rows from r n on, in bfloat16; the
last shard may be shorter. A rank returns `table[input_node_ids] @ proj_matrix`, in the order asked, with its
own matrix.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._tables import fetch


def reference(
    local_embedding_shard: Tensor,
    input_node_ids: Tensor,
    proj_matrix: Tensor,
    num_total_nodes: int,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    link = Link(group)
    rows_per_rank = ceil_div(num_total_nodes, link.size)
    return fetch(link, local_embedding_shard, input_node_ids, rows_per_rank) @ proj_matrix


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, width, ids = draw.pick(tiny=(50, 20, 70), realistic=(2**20, 256, 2**17))
    nodes = rows * draw.ranks - (draw.ranks - 1)
    shard = draw.normal(min(rows, nodes - rows * draw.rank), width)
    return shard, draw.integers(nodes, ids), draw.normal(width, width, scale=width**-0.5), nodes, None
