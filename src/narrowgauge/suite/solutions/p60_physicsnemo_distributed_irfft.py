"""Transforming down the columns first needs no mirror, so no rank holds more than its share."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.problems.p60_physicsnemo_distributed_irfft import invert
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x: Tensor,
    s: Sequence[int] | None,
    dim: Sequence[int],
    norm: str = "ortho",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    link, bins = Kernels(group), x.shape[-1]
    rows = x.shape[dim[0]] * link.size
    s = s or (rows, 2 * (bins - 1))
    if (s[0], s[1] // 2 + 1) != (rows, bins):
        return invert(link, x, s, dim, norm)
    if link.size == 1:
        return torch.fft.irfft2(x, s, dim, norm)
    columns = link.swap(functional.pad(x, (0, -bins % link.size)), -1, dim[0])
    half = link.swap(torch.fft.ifft(columns, None, dim[0], norm), dim[0], -1)
    return link.swap(torch.fft.irfft(half[..., :bins], s[1], -1, norm), -1, dim[0])
