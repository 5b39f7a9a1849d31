import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.solutions._link import Kernels


def solution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | tuple[int, int, int],
    padding: int | tuple[int, int, int],
    dilation: int | tuple[int, int, int],
    groups: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    out = Kernels(group).sum(functional.conv3d(input, weight, None, stride, padding, dilation, groups))
    return out if bias is None else out.add_(bias.view(-1, 1, 1, 1))
