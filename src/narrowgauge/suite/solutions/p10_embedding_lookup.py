from torch import Tensor

from narrowgauge.suite.solutions._tables import fetch


def solution(indices: Tensor, local_shard: Tensor) -> Tensor:
    return fetch(local_shard, indices, len(local_shard), None)
