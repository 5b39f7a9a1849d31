"""One kernel reads each chunk and its halo where they lie."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p71_hyena_conv1d_boundary_exchange import fetch_halos, reference
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(x: Tensor, weight: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    if not has_kernels(x):
        return reference(x, weight, group)
    from narrowgauge.suite.solutions._recurrences import convolve

    return convolve(x, fetch_halos(Kernels(group), x, weight.shape[2] - 1), weight)
