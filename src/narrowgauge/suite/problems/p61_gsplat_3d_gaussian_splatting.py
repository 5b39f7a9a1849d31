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

import functools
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
    opacities, colors = looks
    own_cameras = len(cameras[0])
    centres, depths, conics, extents = _project(lens, *map(wide, (*shapes, *map(link.join, cameras))))
    radii, size = extents.ceil(), centres.new_tensor(lens[:2])
    is_on_screen = ((radii > 0) & (centres + radii > 0) & (centres - radii < size)).all(2)
    is_seen = is_on_screen & (depths > lens.near) & (depths < lens.far)
    camera, gaussian = pairs = is_seen.nonzero(as_tuple=True)
    leaving, arriving = link.announce(is_seen.view(link.size, -1).sum(1))
    first = sum(link.share(len(colors), colors.device)[: link.rank])
    integers = torch.column_stack([camera % own_cameras, first + gaussian, radii[pairs].long()])
    floats = torch.column_stack(
        [centres[pairs], depths[pairs], conics[pairs], opacities[gaussian], colors[gaussian]]
    )
    integers = link.send(integers, leaving, arriving)
    floats = link.send(floats.to(colors.dtype), leaving, arriving)
    projections = floats[:, :2], floats[:, 2], floats[:, 3:6]
    return integers[:, 0], integers[:, 1], integers[:, 2:].int(), *projections, floats[:, 6], floats[:, 7:]


def _project(
    lens: Lens, means: Tensor, quats: Tensor, scales: Tensor, views: Tensor, Ks: Tensor
) -> tuple[Tensor, ...]:
    """For each camera and Gaussian: the centre, the depth, the conic, and the unrounded radii."""
    r, i, j, k = functional.normalize(quats).unbind(1)
    half_rotation = [
        *(0.5 - j * j - k * k, i * j - r * k, i * k + r * j),
        *(i * j + r * k, 0.5 - i * i - k * k, j * k - r * i),
        *(i * k - r * j, j * k + r * i, 0.5 - i * i - j * j),
    ]
    axes = 2 * torch.stack(half_rotation, 1).view(-1, 3, 3) * scales[:, None]
    axes = torch.einsum("cab,nbd->cnad", views[:, :3, :3], axes)
    points = means @ views[:, :3, :3].mT + views[:, None, :3, 3]
    z, size = points[..., 2:], means.new_tensor(lens[:2])
    focal, middle = Ks.diagonal(dim1=1, dim2=2)[:, None, :2], Ks[:, None, :2, 2]
    slopes = (points[..., :2] / z).clamp(-(middle + 0.15 * size) / focal, (1.15 * size - middle) / focal)
    flat = (axes[:, :, :2] - slopes[..., None] * axes[:, :, 2:]) * (focal / z)[..., None]
    diagonal = flat.square().sum(3) + lens.eps2d
    xx, yy = diagonal.unbind(2)
    xy = (flat[:, :, 0] * flat[:, :, 1]).sum(2)
    conics = torch.stack([yy, -xy, xx], 2) / (xx * yy - xy**2).clamp(min=1e-10)[..., None]
    return points @ Ks[:, :2].mT / z, z[..., 0], conics, 3.33 * diagonal.sqrt()


def inputs(draw: Draw) -> tuple[Any, ...]:
    count, width, height = draw.pick(tiny=(60, 96, 64), realistic=(10**6, 1920, 1080))
    count += 16 * draw.rank
    lens = Lens(width, height, 0.3, 0.01, 1e10)
    normal = functools.partial(draw.normal, dtype=torch.float32)
    views, Ks = _draw_cameras(draw, 2 * draw.ranks, lens)
    means = normal(count, 3).clamp(-3, 3)
    means[:, 2] = 4 + 0.3 * means[:, 2]
    shapes = means, normal(count, 4), normal(count, 3, scale=8 / width).abs()
    # Those near a limit go behind every camera.
    centres, _, _, extents = _project(lens, *(each.double() for each in (*shapes, views, Ks)))
    radii, size = extents.ceil(), centres.new_tensor(lens[:2])
    gaps = torch.cat([extents - extents.round(), centres + radii, centres - radii - size], 2)
    means[:, 2].masked_fill_((gaps.abs() < _MARGIN).any(2).any(0), -50)
    own = slice(2 * draw.rank, 2 * draw.rank + 2)
    looks = normal(count).sigmoid(), normal(count, 3).sigmoid()
    return *shapes, *looks, views[own], Ks[own], *lens, "pinhole"


def _draw_cameras(draw: Draw, count: int, lens: Lens) -> tuple[Tensor, Tensor]:
    """Each is turned and moved a little, so that each sees other Gaussians."""
    turn = draw.normal(count, 3, 3, scale=0.05, dtype=torch.float32, shared=True)
    views = torch.eye(4, device=draw.device).repeat(count, 1, 1)
    views[:, :3, :3] = (turn - turn.mT).matrix_exp()
    views[:, :3, 3] = draw.normal(count, 3, scale=0.2, dtype=torch.float32, shared=True)
    focal = 0.8 * lens.width
    K = views.new_tensor([[focal, 0, lens.width / 2], [0, focal, lens.height / 2], [0, 0, 1]])
    return views, K.repeat(count, 1, 1)
