"""What problems 28 and 29 share: a routing with the sizes of its exchange, and the order of its runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw


class Routing(NamedTuple):
    ids: Tensor  # (T, k), distinct for each token
    experts: int
    leaving: list[int]
    arriving: list[int]
    counts: Tensor  # (W, L): the rows from each rank for each of this rank's experts
    hidden: int


def transpose_runs(rows: Tensor, counts: Tensor) -> Tensor:
    """Runs of `counts[a, b]` rows, from the order of a and then b to that of b and then a."""
    outer, inner = counts.shape
    runs = rows.split(counts.flatten().tolist())
    return torch.cat([runs[a * inner + b] for b in range(inner) for a in range(outer)])


def draw_routing(draw: Draw) -> Routing:
    tokens, hidden, local, top_k = draw.pick(tiny=(20, 20, 3, 2), realistic=(4096, 4096, 64 // draw.ranks, 8))
    experts = local * draw.ranks
    ids = draw.normal(draw.ranks, tokens, experts, dtype=torch.float32, shared=True).topk(top_k).indices
    counts = torch.stack([own.flatten().bincount(minlength=experts) for own in ids])
    counts = counts.view(draw.ranks, draw.ranks, local)
    leaving, arriving = counts[draw.rank].sum(1).tolist(), counts[:, draw.rank].sum(1).tolist()
    return Routing(ids[draw.rank], experts, leaving, arriving, counts[:, draw.rank].contiguous(), hidden)
