"""The place of each positive edge's score among its negatives', for all ranks' edges.

`local_pos_scores` is (P,) and `local_neg_scores` is (P, Q), in bfloat16; P differs by rank. Sort a row's
positive and negatives by descending sigmoid: its result is the positive's place, counted from 1. No negative
is close enough to the positive to tie with it. Every rank of `group` returns all ranks' places, joined, in
int64.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(
    local_pos_scores: Tensor, local_neg_scores: Tensor, group: dist.ProcessGroup | None = None
) -> Tensor:
    scores = Link(group).join_rows(torch.cat([local_pos_scores[:, None], local_neg_scores], 1))
    return (scores.sigmoid().argsort(1, descending=True) == 0).byte().argmax(1) + 1


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, negatives = draw.pick(tiny=(30, 50), realistic=(16384, 1000))
    positive = draw.normal(rows + draw.rank % 3 * (16 if draw.aligned else 1)).clamp(-2, 2)
    gaps = draw.normal(len(positive), negatives) - positive[:, None]
    return positive, positive[:, None] + gaps + torch.full_like(gaps, 0.25).copysign(gaps), None
