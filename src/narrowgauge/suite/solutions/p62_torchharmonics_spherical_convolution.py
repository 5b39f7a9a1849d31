import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p62_torchharmonics_spherical_convolution import filter_sphere, mix
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x: Tensor,
    psi: Tensor,
    weight: Tensor,
    groups: int,
    nlon_out: int,
    nlon_in: int,
    azimuth_group: dist.ProcessGroup | None = None,
    polar_group: dist.ProcessGroup | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = filter_sphere(Kernels(azimuth_group), Kernels(polar_group), x, psi, nlon_out, nlon_in)
    return mix(y, weight, groups, bias)
