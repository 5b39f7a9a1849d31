"""Each query's nearest neighbours, among columns that are sharded.

`test_features_rank` is (Q, D) and `train_features_rank_T` is (D, n), in bfloat16. `train_labels_rank` is (1,
n) in int64. Q and n may differ by rank, and `max_k` is at most every rank's n. For each of its own queries, a
rank returns the `max_k` greatest products with the columns of all ranks of `group`, in descending order, and
those columns' labels: two tensors of (Q, `max_k`). No two of those are close enough for rounding to change
their order.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(
    test_features_rank: Tensor,
    train_features_rank_T: Tensor,
    train_labels_rank: Tensor,
    max_k: int,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    labels = train_labels_rank[0]
    return search(Link(group), torch.topk, test_features_rank, train_features_rank_T, labels, max_k)


def search(
    link: Link,
    top: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    queries: Tensor,
    columns: Tensor,
    labels: Tensor,
    count: int,
) -> tuple[Tensor, Tensor]:
    sizes = link.share(len(queries), queries.device)
    similarities, places = top(link.join_rows(queries, sizes) @ columns, count)
    if link.size == 1:
        return similarities, labels[places]

    def send_back(candidates: Tensor) -> Tensor:
        """A row for each of this rank's queries, with all ranks' candidates."""
        arrived = link.send(candidates, sizes, [len(queries)] * link.size)
        return arrived.view(link.size, len(queries), count).transpose(0, 1).flatten(1)

    similarities, best = send_back(similarities).topk(count)
    return similarities, send_back(labels[places]).gather(1, best)


def inputs(draw: Draw) -> tuple[Any, ...]:
    queries, width, columns, count = draw.pick(tiny=(4, 264, 150, 6), realistic=(256, 1024, 160_000, 20))
    everyone = draw.normal(draw.ranks, queries, width, dtype=torch.float32, shared=True)
    everyone = functional.normalize(everyone, dim=2)
    train = functional.normalize(draw.normal(columns, width, dtype=torch.float32))
    # A query's neighbours are multiples of it, 4% apart, on ranks chosen at random.
    planted = (everyone[:, :, None] * 1.04 ** torch.arange(count, device=draw.device)[:, None]).flatten(0, 2)
    order = torch.randperm(draw.ranks * columns, generator=draw.generator(shared=True), device=draw.device)
    places = order[: len(planted)]
    is_own = places // columns == draw.rank
    train[places[is_own] % columns] = planted[is_own]
    own = everyone[draw.rank, draw.rank % 2 :]
    return own.bfloat16(), train.T.bfloat16().contiguous(), draw.integers(1000, 1, columns), count, None
