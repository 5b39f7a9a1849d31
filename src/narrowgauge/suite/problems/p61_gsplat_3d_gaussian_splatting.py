"""Project sharded Gaussians into all ranks' cameras, and send each camera those that it sees.

A rank has N Gaussians, a number that differs by rank: `means` (N, 3), `quats` (N, 4), `scales` (N, 3),
`opacities` (N,) and `colors` (N, D). It has C pinhole cameras: `viewmats` (C, 4, 4), of which R is the
upper-left 3 x 3 and t the top of the last column, and `Ks` (C, 3, 3), with fx, fy, cx and cy in the usual
places. All are float32. For a Gaussian and a camera, with w and h for the image's size:

1. Q is the rotation of the normalized quaternion, whose real part is first, and
   `Sigma = Q @ diag(scales**2) @ Q.T`.
2. `(x, y, z) = R @ mean + t`. The depth is z, and `mean2d = K[:2] @ (x, y, z) / z`.
3. `a = clamp(x / z, -(cx + 0.15 w) / fx, (1.15 w - cx) / fx)`, and b is the same with y, cy, h and fy.
4. `J = [[fx, 0, -fx a], [0, fy, -fy b]] / z`, and `S = J @ R @ Sigma @ R.T @ J.T + eps2d * I`.
5. `conic = (S[1, 1], -S[0, 1], S[0, 0]) / max(det(S), 1e-10)`, and `radii = ceil(3.33 * sqrt(diag(S)))`.
6. The pair is kept if z is strictly between the planes, and on both axes the radius is positive,
   `mean2d + radius > 0`, and `mean2d - radius` is under the image's size. No input is close enough to a limit
   for rounding to matter.

A rank returns its cameras' pairs by source rank, then camera, then Gaussian:
`(camera_ids, gaussian_ids, radii, means2d, depths, conics, opacities, colors)`. The ids are int64 and the
radii int32. Cameras are counted within the rank, and Gaussians over all ranks. (ParallelKernelBench's
reference counts them from the receiver's first, so different senders' ids collide.)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide

_MARGIN = 0.01  # of the inputs from any limit, in pixels


class Lens(NamedTuple):
    width: int
    height: int
    eps2d: float
    near: float
    far: float


def reference(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    image_width: int,
    image_height: int,
    eps2d: float = 0.3,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    camera_model: str = "pinhole",
) -> tuple[Tensor, ...]:
    lens = Lens(image_width, image_height, eps2d, near_plane, far_plane)
    return distribute(Link(), (means, quats, scales), (opacities, colors), (viewmats, Ks), lens, camera_model)


def distribute(
    link: Link,
    shapes: Sequence[Tensor],
    looks: Sequence[Tensor],
    cameras: Sequence[Tensor],
    lens: Lens,
    model: str,
) -> tuple[Tensor, ...]:
    if model != "pinhole":
        raise ValueError(f'camera_model must be "pinhole"; got {model!r}')
    (opacities, colors), own = looks, len(cameras[0])
    centres, depths, conics, extents = _project(lens, *map(wide, (*shapes, *map(link.join, cameras))))
    radii, size = extents.ceil(), centres.new_tensor(lens[:2])
    is_seen = (
        ((radii > 0) & (centres + radii > 0) & (centres - radii < size)).all(2)
        & (depths > lens.near)
        & (depths < lens.far)
    )
    camera, gaussian = pairs = is_seen.nonzero(as_tuple=True)
    leaving, arriving = link.announce(is_seen.view(link.size, -1).sum(1))
    first = sum(link.share(len(colors), colors.device)[: link.rank])
    whole = torch.cat([(camera % own)[:, None], (first + gaussian)[:, None], radii[pairs].long()], 1)
    real = torch.cat(
        [centres[pairs], depths[pairs][:, None], conics[pairs], opacities[gaussian, None], colors[gaussian]],
        1,
    )
    whole, real = link.send(whole, leaving, arriving), link.send(real.to(colors.dtype), leaving, arriving)
    return (
        whole[:, 0],
        whole[:, 1],
        whole[:, 2:].int(),
        real[:, :2],
        real[:, 2],
        real[:, 3:6],
        real[:, 6],
        real[:, 7:],
    )


def _project(
    lens: Lens, means: Tensor, quats: Tensor, scales: Tensor, views: Tensor, Ks: Tensor
) -> tuple[Tensor, ...]:
    """For each camera and Gaussian: the centre, the depth, the conic, and the unrounded radii."""
    r, i, j, k = functional.normalize(quats).unbind(1)
    entries = [
        0.5 - j * j - k * k,
        i * j - r * k,
        i * k + r * j,
        i * j + r * k,
        0.5 - i * i - k * k,
        j * k - r * i,
        i * k - r * j,
        j * k + r * i,
        0.5 - i * i - j * j,
    ]
    axes = 2 * torch.stack(entries, 1).view(-1, 3, 3) * scales[:, None]
    axes, points = (
        torch.einsum("cab,nbd->cnad", views[:, :3, :3], axes),
        means @ views[:, :3, :3].mT + views[:, None, :3, 3],
    )
    z, size = points[..., 2:], means.new_tensor(lens[:2])
    focal, middle = Ks.diagonal(dim1=1, dim2=2)[:, None, :2], Ks[:, None, :2, 2]
    slopes = (points[..., :2] / z).clamp(-(middle + 0.15 * size) / focal, (1.15 * size - middle) / focal)
    flat = (axes[:, :, :2] - slopes[..., None] * axes[:, :, 2:]) * (focal / z)[..., None]
    diagonal, cross = flat.square().sum(3) + lens.eps2d, flat.prod(2).sum(2)
    conics = (
        torch.stack([diagonal[..., 1], -cross, diagonal[..., 0]], 2)
        / (diagonal.prod(2) - cross**2).clamp(min=1e-10)[..., None]
    )
    return points @ Ks[:, :2].mT / z, z[..., 0], conics, 3.33 * diagonal.sqrt()


def inputs(draw: Draw) -> tuple[Any, ...]:
    count, width, height = draw.pick(tiny=(60, 96, 64), realistic=(10**6, 1920, 1080))
    count, cameras, lens = count + 16 * draw.rank, 2 * draw.ranks, Lens(width, height, 0.3, 0.01, 1e10)
    options: dict[str, Any] = {"dtype": torch.float32}
    # Each camera is turned and moved a little, so that each sees other Gaussians.
    turn, views = (
        draw.normal(cameras, 3, 3, scale=0.05, shared=True, **options),
        torch.eye(4, device=draw.device).repeat(cameras, 1, 1),
    )
    views[:, :3, :3], views[:, :3, 3] = (
        (turn - turn.mT).matrix_exp(),
        draw.normal(cameras, 3, scale=0.2, shared=True, **options),
    )
    Ks = views.new_tensor([[0.8 * width, 0, width / 2], [0, 0.8 * width, height / 2], [0, 0, 1]]).repeat(
        cameras, 1, 1
    )
    means = draw.normal(count, 3, **options).clamp(-3, 3) * views.new_tensor([1, 1, 0.3]) + views.new_tensor(
        [0, 0, 4]
    )
    shapes = means, draw.normal(count, 4, **options), draw.normal(count, 3, scale=8 / width, **options).abs()
    # Those near a limit go behind every camera.
    centres, _, _, extents = _project(lens, *(each.double() for each in (*shapes, views, Ks)))
    gaps = torch.cat(
        [
            extents - extents.round(),
            centres + extents.ceil(),
            centres - extents.ceil() - centres.new_tensor(lens[:2]),
        ],
        2,
    )
    means[:, 2].masked_fill_((gaps.abs() < _MARGIN).any(2).any(0), -50)
    own = slice(2 * draw.rank, 2 * draw.rank + 2)
    looks = draw.normal(count, **options).sigmoid(), draw.normal(count, 3, **options).sigmoid()
    return *shapes, *looks, views[own], Ks[own], *lens, "pinhole"
