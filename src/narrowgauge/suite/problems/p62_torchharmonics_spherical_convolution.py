"""A convolution on a sphere whose grid is sharded both ways.

x is (B, C, latitudes, longitudes) in float32; `polar_group` shards the first of those, and `azimuth_group`
the second. `psi` is a sparse COO tensor of (K, nlat_out, own latitudes * `nlon_in`), shared within an azimuth
group. With `n = nlon_in / nlon_out`, `y[b, c, k, i, j]` is the sum, over the polar ranks and over l and m, of
`psi[k, i, l * nlon_in + m] * x[b, c, l, (m + n * j) % nlon_in]`. `weight`, (O, C / groups, K), then mixes
each group's channels and the K kernels, and `bias`, (O,) or None, is added.

A rank returns its share of i and of j: (B, O, latitudes, longitudes). A size is shared among p ranks as
`ceil(size / p)` each, with the rest for the last. If that would leave the last nothing, the others get
`floor(size / p)`.
"""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide


def reference(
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
    y = filter_sphere(Link(azimuth_group), Link(polar_group), x, psi, nlon_out, nlon_in)
    return mix(y, weight, groups, bias)


def filter_sphere(azimuth: Link, polar: Link, x: Tensor, psi: Tensor, nlon_out: int, nlon_in: int) -> Tensor:
    channels = x.shape[1]
    # Whole circles of a share of the channels, with batch and channel last so that each tap reads one run.
    x = _swap(azimuth, x, 1, 3, nlon_in).permute(2, 3, 0, 1).contiguous()
    psi = psi.coalesce()
    kernel, row, point = psi.indices()
    longitudes = (point[:, None] + nlon_in // nlon_out * torch.arange(nlon_out, device=x.device)) % nlon_in
    taps = x[(point // nlon_in)[:, None], longitudes] * wide(psi.values())[:, None, None, None]
    y = taps.new_zeros(psi.shape[0] * psi.shape[1], *taps.shape[1:])
    y.index_add_(0, kernel * psi.shape[1] + row, taps)
    y = polar.sum(y).unflatten(0, psi.shape[:2]).split(shares(psi.shape[1], polar.size), 1)[polar.rank]
    return _swap(azimuth, y.permute(3, 4, 0, 1, 2).to(x.dtype), 4, 1, channels)


def mix(y: Tensor, weight: Tensor, groups: int, bias: Tensor | None) -> Tensor:
    y, weight = y.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    out = torch.einsum("bgckij,gock->bgoij", y, weight).flatten(1, 2)
    return out if bias is None else out + bias[:, None, None]


def shares(size: int, ranks: int) -> list[int]:
    each = ceil_div(size, ranks)
    each = each if each * (ranks - 1) < size else size // ranks
    return [*[each] * (ranks - 1), size - each * (ranks - 1)]


def _swap(link: Link, x: Tensor, scatter_dim: int, gather_dim: int, whole: int) -> Tensor:
    """As `Link.swap`, in `shares`. `whole` is the gathered size."""
    if link.size == 1:
        return x
    parts = x.split(shares(x.shape[scatter_dim], link.size), scatter_dim)
    own = parts[link.rank].shape
    shapes = [(*own[:gather_dim], size, *own[gather_dim + 1 :]) for size in shares(whole, link.size)]
    leaving = [part.numel() for part in parts]
    arriving = [math.prod(shape) for shape in shapes]
    runs = link.send(torch.cat([part.flatten() for part in parts]), leaving, arriving).split(arriving)
    return torch.cat([run.view(shape) for run, shape in zip(runs, shapes, strict=True)], gather_dim)


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, channels, nlat, nlon, stride = draw.pick(tiny=(2, 6, 11, 18, 2), realistic=(32, 8, 128, 256, 1))
    size = 2 if draw.ranks % 2 == 0 else 1
    band, place = divmod(draw.rank, size)
    bands, grid = draw.ranks // size, draw.grid(size)
    latitudes = shares(nlat, bands)[band]
    normal = functools.partial(draw.normal, dtype=torch.float32)
    # Four taps for each kernel and row, one in each quarter of the band.
    taps = torch.arange(3 * nlat * 4, device=draw.device)
    quarter = latitudes * nlon // 4
    points = draw.integers(2**30, bands, len(taps), shared=True)[band] % quarter + taps % 4 * quarter
    values = normal(bands, len(taps), scale=0.5, shared=True)[band]
    indices = torch.stack([taps // (4 * nlat), taps // 4 % nlat, points])
    with torch.sparse.check_sparse_tensor_invariants():
        psi = torch.sparse_coo_tensor(indices, values, (3, nlat, latitudes * nlon)).coalesce()
    x = normal(batch, channels, latitudes, shares(nlon, size)[place])
    weight = normal(channels, channels // 2, 3, scale=0.3, shared=True)
    bias = normal(channels, scale=0.3, shared=True)
    return x, psi, weight, 2, nlon // stride, nlon, grid.inner, grid.outer, bias
