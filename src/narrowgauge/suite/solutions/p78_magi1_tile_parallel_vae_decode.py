"""Latents are hundreds of times smaller than pixels, so ranks exchange those, and no tile is ever stored."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p78_magi1_tile_parallel_vae_decode import Axis, reference
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(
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
    length = tile_latent_min_length + first_frame_as_image
    sides = (tile_latent_min_height, tile_latent_min_width)
    overlap, upsample = spatial_tile_overlap_factor, spatial_upsample * sr_ratio
    if not has_kernels(z):
        overlaps = (overlap, temporal_tile_overlap_factor)
        return reference(z, length, *sides, *overlaps, upsample, temporal_upsample, group=group)
    from narrowgauge.suite.solutions._video_decoding import decode_tiles

    axes = (
        Axis(z.shape[2], length, temporal_tile_overlap_factor, temporal_upsample),
        *(Axis(size, side, overlap, upsample) for size, side in zip(z.shape[3:], sides, strict=True)),
    )
    return decode_tiles(Kernels(group).stack(z[:, :3].contiguous()), axes)
