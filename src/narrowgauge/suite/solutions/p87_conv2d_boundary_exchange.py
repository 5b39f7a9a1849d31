import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.problems.p87_conv2d_boundary_exchange import with_halos
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int = 1,
    padding: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    if (link := Kernels(group)).size == 1:
        return functional.conv2d(x, weight, bias, stride, padding)
    return functional.conv2d(with_halos(link, x, padding), weight, bias, stride, (0, padding))
