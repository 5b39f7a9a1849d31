"""Sample the neighbourhood of some seed nodes, hop by hop, in a graph whose edges are spread over the ranks.

All tensors are int64. Node v's edges are the positions from local_adj_row_ptr[v] up to local_adj_row_ptr[v +
1] of local_adj_col, which holds each edge's neighbour. local_adj_row_ptr and node_to_rank are the same on all
ranks. A rank's local_adj_col is right only for the edges of the nodes that it owns, as node_to_rank says, so
other neighbours must come from their owner. Degrees have a heavy tail, and some are zero.

Each rank has its own distinct seed_nodes. They start its list of nodes, and are its first frontier. For each
k in fanouts, go through the frontier in order, and take each node's first k edges, or all of them if k < 0.
Neighbours that are not yet in the list join it in order of first appearance, and are the next frontier.

Return (node, row, col, edge): the list, and then for each edge taken, in order, the neighbour's index in the
list, the frontier node's index in it, and the edge's position. A rank whose frontier is empty must go on
serving the others. `replace` is ignored. Do not loop over nodes on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import exchange


def reference(
    seed_nodes: Tensor,
    fanouts: Sequence[int],
    local_adj_row_ptr: Tensor,
    local_adj_col: Tensor,
    node_to_rank: Tensor,
    group: dist.ProcessGroup | None = None,
    replace: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def ask_owners(edges: Tensor, splits: Tensor) -> Tensor:
        incoming = exchange(splits, group)
        asking, asked = splits.tolist(), incoming.tolist()
        requests = exchange(edges, group, asking, asked)
        return exchange(local_adj_col[requests], group, asked, asking)

    return sample(
        seed_nodes, fanouts, local_adj_row_ptr, node_to_rank, dist.get_world_size(group), ask_owners
    )


def sample(
    seeds: Tensor,
    fanouts: Sequence[int],
    row_ptr: Tensor,
    node_to_rank: Tensor,
    ranks: int,
    ask_owners: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`ask_owners` takes edges in order of owner, with each owner's count, and returns their neighbours."""
    index_of = torch.full_like(node_to_rank, -1)
    index_of[seeds] = torch.arange(len(seeds), device=seeds.device)
    nodes, rows, cols, edges = [seeds], [seeds[:0]], [seeds[:0]], [seeds[:0]]
    for fanout in fanouts:
        frontier, known = nodes[-1], sum(map(len, nodes))
        degrees = row_ptr[frontier + 1] - row_ptr[frontier]
        taken = degrees if fanout < 0 else degrees.clamp(max=fanout)
        source = torch.repeat_interleave(taken)
        record = torch.arange(len(source), device=seeds.device)
        edge = (row_ptr[frontier] - taken.cumsum(0) + taken)[source] + record

        owner = node_to_rank[frontier][source]
        by_owner, neighbour = owner.argsort(stable=True), torch.empty_like(edge)
        neighbour[by_owner] = ask_owners(edge[by_owner], torch.bincount(owner, minlength=ranks))

        first = torch.full_like(index_of, len(record)).scatter_reduce_(0, neighbour, record, "amin")
        fresh = neighbour[(first[neighbour] == record) & (index_of[neighbour] < 0)]
        index_of[fresh] = torch.arange(known, known + len(fresh), device=seeds.device)
        nodes.append(fresh)
        rows.append(index_of[neighbour])
        cols.append(known - len(frontier) + source)
        edges.append(edge)
    return torch.cat(nodes), torch.cat(rows), torch.cat(cols), torch.cat(edges)


def inputs(draw: Draw) -> tuple[Any, ...]:
    nodes, edges, seeds, fanouts = draw.pick(
        tiny=(2000, 12000, 140, [3, -1, 2]), realistic=(2_000_000, 50_000_000, 1024, [15, 10, 5])
    )
    # Shares of the edges follow Zipf's law, and a tenth of the nodes have none.
    shares = (
        4000 // (draw.integers(1000, nodes, shared=True) + 4) * (draw.integers(10, nodes, shared=True) > 0)
    )
    # The first nodes are a dead end: `seeds` whose edges stay within it, then as many without edges.
    has_dead_end = draw.size == "tiny" and draw.ranks > 1
    if has_dead_end:
        shares[seeds : 2 * seeds] = 0
    row_ptr = torch.nn.functional.pad(shares.cumsum(0), (1, 0)) * edges // shares.sum()
    node_to_rank = draw.integers(draw.ranks, nodes, shared=True)
    owned = node_to_rank.repeat_interleave(row_ptr.diff(), output_size=edges) == draw.rank
    col = draw.integers(nodes, edges, shared=True).where(owned, draw.integers(nodes, edges))
    if has_dead_end:
        col[: row_ptr[seeds]] %= 2 * seeds
    # The last rank starts there, so in the third hop it only serves the others.
    among = seeds if has_dead_end and draw.rank == draw.ranks - 1 else nodes
    seed_nodes = torch.randperm(among, generator=draw.generator(), device=draw.device)[:seeds].clone()
    return seed_nodes, fanouts, row_ptr, col, node_to_rank
