from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(hidden_states: Tensor, weight_shard: Tensor, bias_shard: Tensor) -> Tensor:
    return Kernels().join((hidden_states @ weight_shard.T).add_(bias_shard), 1)
