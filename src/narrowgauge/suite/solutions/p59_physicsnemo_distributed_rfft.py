from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.suite.problems.p59_physicsnemo_distributed_rfft import transform
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x: Tensor, s: Sequence[Any], dim: Sequence[int], norm: str = "ortho", group: Any = None
) -> Tensor:
    if (link := Kernels(group)).size == 1:
        return torch.fft.rfft2(x, [length or -1 for length in s], dim, norm)
    return transform(link, x, s, dim, norm)
