"""Send each feature of a keyed jagged tensor to the rank that owns it.

Every rank has samples for all features, and rank d of `pg` owns the d-th run of `key_splits[d]` of them.
Here, feature f has `stride_per_key[f]` samples, or without that list `batch_size`; both may differ by rank.
`lengths` has a count for each sample, feature by feature. `values`, and `weights` if given, have so many
entries for each.

A rank orders what it receives by feature, then source, then sample. With s = `stagger`, which divides W, the
source in place `x s + y` is rank `x + y W / s`. It returns a dict of tensors:

- `lengths` and `values`, flat, and `weights` if they were given.
- Without `stride_per_key`: `stride_per_rank`, each rank's batch size in rank order, and `stride`, their sum.
- With it: `stride_per_key_per_rank`, the samples of each own feature (down) from each place (across).
"""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link

RULES = Rules(tolerances={0: 0.0}, varies=True)


def reference(
    lengths: Tensor,
    values: Tensor,
    key_splits: list[int],
    batch_size: int,
    pg: dist.ProcessGroup | None = None,
    weights: Tensor | None = None,
    stride_per_key: list[int] | None = None,
    stagger: int = 1,
) -> dict[str, Tensor]:
    entries = {"values": values} | ({} if weights is None else {"weights": weights})
    return distribute(Link(pg), lengths, entries, key_splits, batch_size, stride_per_key, stagger)


def distribute(
    link: Link,
    lengths: Tensor,
    entries: dict[str, Tensor],
    key_splits: list[int],
    batch_size: int,
    stride_per_key: list[int] | None,
    stagger: int,
) -> dict[str, Tensor]:
    samples = stride_per_key or [batch_size] * sum(key_splits)
    own_sizes = torch.tensor([*samples, batch_size]).to(lengths.device, non_blocking=True)
    ends = functional.pad(lengths.cumsum(0), (1, 0))[functional.pad(own_sizes[:-1].cumsum(0), (1, 0))]
    table = link.stack(torch.cat([own_sizes, ends.diff()]))
    sizes = table.tolist()
    bounds = list(itertools.pairwise([0, *itertools.accumulate(key_splits)]))
    own = range(*bounds[link.rank])
    sources = [place // stagger + place % stagger * (link.size // stagger) for place in range(link.size)]

    def move(x: Tensor, counts: list[list[int]]) -> Tensor:
        """`counts[source][feature]` of x's elements belong together."""
        leaving = [sum(counts[link.rank][first:end]) for first, end in bounds]
        runs = [row[own.start : own.stop] for row in counts]
        arrived = link.send(x, leaving, [*map(sum, runs)])
        pieces = arrived.split([count for row in runs for count in row])
        ordered = [pieces[source * len(own) + f] for f in range(len(own)) for source in sources]
        # A rank may own no feature.
        return torch.cat([arrived[:0], *ordered])

    features = len(samples)
    moved = {name: move(x, [row[features + 1 :] for row in sizes]) for name, x in entries.items()}
    if stride_per_key is None:
        strides = {"stride": table[:, features].sum(), "stride_per_rank": table[:, features].clone()}
    else:
        strides = {"stride_per_key_per_rank": table[sources, own.start : own.stop].T.contiguous()}
    return {"lengths": move(lengths, sizes), "values": moved.pop("values"), **strides, **moved}


def inputs(draw: Draw) -> tuple[Any, ...]:
    features, batch = draw.pick(tiny=(draw.ranks, 6), realistic=(26, 8192))
    key_splits = [features // draw.ranks + rank % 3 for rank in range(draw.ranks)]
    key_splits[0] += 1
    batch += draw.rank
    lengths = draw.integers(draw.pick(tiny=5, realistic=26), sum(key_splits) * batch)
    total = int(lengths.sum())
    stagger = 2 if draw.ranks % 2 == 0 else 1
    weights = draw.normal(total, dtype=torch.float32)
    return lengths, draw.integers(10**6, total), key_splits, batch, None, weights, None, stagger
