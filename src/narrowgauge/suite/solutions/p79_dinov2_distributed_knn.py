"""The best columns lie in the runs with the greatest maxima, so only those runs are searched."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.problems.p79_dinov2_distributed_knn import search
from narrowgauge.suite.solutions._link import Kernels


def solution(
    test_features_rank: Tensor,
    train_features_rank_T: Tensor,
    train_labels_rank: Tensor,
    max_k: int,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    labels = train_labels_rank[0]
    return search(Kernels(group), _top, test_features_rank, train_features_rank_T, labels, max_k)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # The two searches are then about as long as each other.
    length = 1 << math.isqrt(scores.shape[1] // max(count, 1)).bit_length()
    if scores.shape[1] < length * count:
        return scores.topk(count)
    if missing := -scores.shape[1] % length:
        scores = functional.pad(scores, (0, missing), value=-torch.inf)
    runs = scores.unflatten(1, (-1, length))
    best = runs.amax(2).topk(count, sorted=False).indices
    similarities, places = runs.gather(1, best[..., None].expand(-1, -1, length)).flatten(1).topk(count)
    return similarities, best.gather(1, places // length) * length + places % length
