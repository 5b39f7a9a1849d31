from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.solutions._link import Kernels


def solution(hidden_states: Tensor, weight_shard: Tensor, bias_shard: Tensor) -> Tensor:
    return Kernels().join(functional.linear(hidden_states, weight_shard, bias_shard), 1)
