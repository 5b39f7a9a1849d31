import torch.distributed as dist
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.suite.solutions._tables import fetch


def solution(
    local_embedding_shard: Tensor,
    input_node_ids: Tensor,
    proj_matrix: Tensor,
    num_total_nodes: int,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    rows_per_rank = ceil_div(num_total_nodes, dist.get_world_size(group))
    return fetch(local_embedding_shard, input_node_ids, rows_per_rank, group) @ proj_matrix
