from typing import Any

from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(x: Tensor, scatter_dim: int, gather_dim: int, group: Any = None) -> Tensor:
    return Kernels(group).swap(x, scatter_dim, gather_dim)
