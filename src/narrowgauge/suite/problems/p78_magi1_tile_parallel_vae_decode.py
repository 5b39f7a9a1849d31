"""Decode a video's latents in overlapping tiles, which the ranks share out, and blend the tiles together.

z is (B, C, T, H, W), and differs by rank. Each of its last three axes has a tile length l, an overlap o and
an upsampling factor u. first_frame_as_image adds 1 to the temporal l, and sr_ratio multiplies the spatial u.
Then stride = int(l * (1 - o)), blend = int(l * u * o) and keep = l * u - blend. A tile starts at every
stride, and is cut off at the edge.

1. Number the tiles by time, then height, then width, and sort them stably by falling size. The i-th in that
   order belongs to rank i % ranks, and is decoded from that rank's z.
2. Decoding upsamples the first three channels (cycling, if C < 3) trilinearly, with align_corners=False.
3. Blend each tile along time, then height, then width, each time with the unblended tile before it on that
   axis. With e = min(blend, both tiles' lengths), for i < e:
   tile[i] = before[len(before) - e + i] * (1 - i / e) + tile[i] * (i / e).
4. Cut each tile to its first `keep` on each axis, and join them.

Every rank returns the whole video, (B, 3, T', H', W') in bfloat16. Exchange only tensors.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import stacked

Tile = tuple[int, ...]


class Axis(NamedTuple):
    size: int
    length: int
    overlap: float
    upsample: int

    @property
    def spans(self) -> list[range]:
        starts = range(0, self.size, int(self.length * (1 - self.overlap)))
        return [range(start, min(start + self.length, self.size)) for start in starts]

    @property
    def blend(self) -> int:
        return int(self.length * self.upsample * self.overlap)

    @property
    def keep(self) -> int:
        return self.length * self.upsample - self.blend


def reference(
    z: Tensor,
    tile_latent_min_length: int,
    tile_latent_min_height: int,
    tile_latent_min_width: int,
    spatial_tile_overlap_factor: float,
    temporal_tile_overlap_factor: float,
    spatial_upsample: int,
    temporal_upsample: int,
    sr_ratio: int = 1,
    first_frame_as_image: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    spatial = (spatial_tile_overlap_factor, spatial_upsample * sr_ratio)
    axes = (
        Axis(
            z.shape[2],
            tile_latent_min_length + first_frame_as_image,
            temporal_tile_overlap_factor,
            temporal_upsample,
        ),
        Axis(z.shape[3], tile_latent_min_height, *spatial),
        Axis(z.shape[4], tile_latent_min_width, *spatial),
    )
    order, ranks = by_falling_size(axes), dist.get_world_size(group)
    own = [_decode(z, tile, axes) for tile in order[dist.get_rank(group) :: ranks]]
    everyone = _gather(own, math.ceil(len(order) / ranks), z, group)
    decoded = {tile: everyone[place % ranks][place // ranks] for place, tile in enumerate(order)}
    return _join(decoded, (), axes)


def by_falling_size(axes: tuple[Axis, ...]) -> list[Tile]:
    lengths = [[len(span) for span in axis.spans] for axis in axes]
    tiles = itertools.product(*(range(len(each)) for each in lengths))
    return sorted(tiles, key=lambda tile: -math.prod(map(list.__getitem__, lengths, tile)))


def _video_dtype(z: Tensor) -> torch.dtype:
    return torch.float64 if z.dtype == torch.float64 else torch.bfloat16


def _decode(z: Tensor, tile: Tile, axes: tuple[Axis, ...]) -> Tensor:
    spans = [axis.spans[n] for axis, n in zip(axes, tile, strict=True)]
    latents = z[:, :3, *(slice(span.start, span.stop) for span in spans)]
    latents = latents if z.shape[1] >= 3 else latents.repeat(1, 3, 1, 1, 1)[:, :3]
    size = [len(span) * axis.upsample for span, axis in zip(spans, axes, strict=True)]
    wide = latents.to(torch.promote_types(z.dtype, torch.float32))
    return functional.interpolate(wide, size, mode="trilinear", align_corners=False).to(_video_dtype(z))


def _gather(tiles: list[Tensor], most: int, z: Tensor, group: dist.ProcessGroup | None) -> list[list[Tensor]]:
    """Each rank's tiles, padded with empty ones to `most`."""
    own_shapes = torch.tensor([*(t.shape for t in tiles), *[[0] * 5] * (most - len(tiles))], device=z.device)
    shapes = stacked(own_shapes, group).tolist()
    sizes = [[math.prod(shape) for shape in theirs] for theirs in shapes]
    padding = z.new_zeros(max(map(sum, sizes)) - sum(t.numel() for t in tiles), dtype=_video_dtype(z))
    everyone = stacked(torch.cat([*(tile.flatten() for tile in tiles), padding]), group)
    return [
        list(map(Tensor.view, flat[: sum(counts)].split(counts), theirs))
        for flat, counts, theirs in zip(everyone, sizes, shapes, strict=True)
    ]


def _join(decoded: dict[Tile, Tensor], start: Tile, axes: tuple[Axis, ...]) -> Tensor:
    """All the tiles whose numbers begin with `start`."""
    if len(start) == 3:
        return _blend(decoded, start, axes)
    parts = [_join(decoded, (*start, n), axes) for n in range(len(axes[len(start)].spans))]
    return torch.cat(parts, 2 + len(start))


def _blend(decoded: dict[Tile, Tensor], tile: Tile, axes: tuple[Axis, ...]) -> Tensor:
    out = decoded[tile].clone()
    for index, axis in enumerate(axes):
        if tile[index] and axis.blend:
            before, dim = decoded[(*tile[:index], tile[index] - 1, *tile[index + 1 :])], 2 + index
            extent = min(axis.blend, before.shape[dim], out.shape[dim])
            ramp = torch.arange(
                extent, dtype=torch.promote_types(out.dtype, torch.float32), device=out.device
            )
            ramp, head = (ramp / extent).view(-1, *[1] * (2 - index)), out.narrow(dim, 0, extent)
            head.copy_(before.narrow(dim, -extent, extent) * (1 - ramp) + head * ramp)
    return out[:, :, *(slice(axis.keep) for axis in axes)]


def inputs(draw: Draw) -> tuple[Any, ...]:
    shape, options = draw.pick(
        tiny=((1, 4, 3, 7, 13), (3, 4, 4, 0.25, 0.5, 2, 1, 2, True)),
        realistic=((1, 16, 6, 90, 90), (3, 32, 32, 0.25, 0.0, 8, 4, 1, False)),
    )
    return draw.normal(*shape), *options
