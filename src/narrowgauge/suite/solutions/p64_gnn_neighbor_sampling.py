"""The reference's sampling, with each hop's requests and replies on our ragged all-to-all."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems.p64_gnn_neighbor_sampling import sample


def solution(
    seed_nodes: Tensor,
    fanouts: Sequence[int],
    local_adj_row_ptr: Tensor,
    local_adj_col: Tensor,
    node_to_rank: Tensor,
    group: dist.ProcessGroup | None = None,
    replace: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def ask_owners(edges: Tensor, splits: Tensor) -> Tensor:
        asked = int(comm.reduce_scatter(splits, group=group))
        requests, incoming = comm.all_to_all_v(edges, splits, capacity=asked, group=group)
        return comm.all_to_all_v(local_adj_col[requests], incoming, capacity=len(edges), group=group)[0]

    return sample(
        seed_nodes, fanouts, local_adj_row_ptr, node_to_rank, dist.get_world_size(group), ask_owners
    )
