"""Decoding a video in one kernel. A pixel blends at most four tiles, sampled from their owners' latents."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.suite.problems.p78_magi1_tile_parallel_vae_decode import Axis, by_falling_size

_TILE = (16, 64)


class Latents(NamedTuple):
    first: tl.tensor  # of one channel of one video, on rank 0
    rank_stride: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def _look_up(table: tl.tensor, pixel: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    line = table + 4 * tl.minimum(pixel, size - 1)
    return tl.load(line).to(tl.int32), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3)


@triton.jit
def _neighbour(position: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The latent before or after a position, and its weight."""
    before = position.to(tl.int32)
    return before + STEP, position - before if STEP else 1 - (position - before)


@triton.jit
def _sample(
    latents: Latents, owner: tl.tensor, t: tl.tensor, y: tl.tensor, x: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    first = latents.first + tl.load(owner, wanted, other=0).to(tl.int64) * latents.rank_stride
    total = tl.zeros(owner.shape, tl.float32)
    for corner in tl.static_range(8):
        frame, frame_weight = _neighbour(t, corner // 4)
        row, row_weight = _neighbour(y, corner // 2 % 2)
        column, column_weight = _neighbour(x, corner % 2)
        weight = frame_weight * row_weight * column_weight
        place = (frame * latents.height + row) * latents.width + column
        total += tl.load(first + place, wanted & (weight > 0), other=0).to(tl.float32) * weight
    return total


@triton.jit
def decode_video(
    z: tl.tensor,
    owners: tl.tensor,
    times: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    rank_stride: tl.tensor,
    channels: tl.tensor,
    latent_frames: tl.tensor,
    latent_height: tl.tensor,
    latent_width: tl.tensor,
    tiles_down: tl.tensor,
    tiles_across: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)
    image = tl.program_id(0) // across // down
    row = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    channel = (image // frames // 3 * channels + image // frames % 3 % channels).to(tl.int64)
    latents = Latents(
        z + channel * latent_frames * latent_height * latent_width, rank_stride, latent_height, latent_width
    )
    t_tile, t, t_before, t_ramp = _look_up(times, image % frames, frames)
    y_tile, y, y_before, y_ramp = _look_up(rows, row, height)
    x_tile, x, x_before, x_ramp = _look_up(columns, column, width)
    owner = owners + (t_tile * tiles_down + y_tile) * tiles_across + x_tile
    inside = (row < height) & (column < width)

    pixel = _sample(latents, owner, t, y, x, inside)
    if t_ramp < 1:
        before = _sample(latents, owner - tiles_down * tiles_across, t_before, y, x, inside)
        pixel = before * (1 - t_ramp) + pixel * t_ramp
    if tl.min(y_ramp) < 1:
        before = _sample(latents, owner - tiles_across, t, y_before, x, inside & (y_ramp < 1))
        pixel = before * (1 - y_ramp) + pixel * y_ramp
    if tl.min(x_ramp) < 1:
        before = _sample(latents, owner - 1, t, y, x_before, inside & (x_ramp < 1))
        pixel = before * (1 - x_ramp) + pixel * x_ramp
    tl.store(out + (image.to(tl.int64) * height + row) * width + column, pixel.to(tl.bfloat16), inside)


def decode_tiles(latents: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    """`latents` are all ranks', contiguous: (ranks, B, C, T, H, W), with C at most 3."""
    ranks, batch, *latent_shape = latents.shape
    owners, *tables = _make_tables(axes, ranks, latents.device)
    frames, height, width = map(len, tables)
    out = latents.new_empty((batch, 3, frames, height, width), dtype=torch.bfloat16)
    programs = batch * 3 * frames * ceil_div(height, _TILE[0]) * ceil_div(width, _TILE[1])
    sizes = (latents.numel() // ranks, *latent_shape, *owners.shape[1:], frames, height, width)
    arguments = (latents, owners, *tables, out, *sizes)
    launch(latents.device, Launch(decode_video, programs, arguments, _TILE, warps=8))
    return out


@functools.lru_cache(maxsize=16)
def _make_tables(axes: tuple[Axis, ...], ranks: int, device: torch.device) -> list[Tensor]:
    """Each tile's owner, and each axis's pixels."""
    owners = torch.empty([len(axis.spans) for axis in axes], dtype=torch.int32, device="cpu")
    for place, tile in enumerate(by_falling_size(axes)):
        owners[tile] = place % ranks
    return [
        owners.to(device),
        *(torch.tensor(_describe(a), dtype=torch.float32, device=device) for a in axes),
    ]


def _describe(axis: Axis) -> list[tuple[int, float, float, float]]:
    """For each pixel: its tile, its place among the latents in that and in the one before, and the ramp."""

    def position(span: range, pixel: int) -> float:
        return span.start + min(max((pixel + 0.5) / axis.upsample - 0.5, 0), len(span) - 1)

    lines = []
    for tile, (before, span) in enumerate(zip([range(0), *axis.spans], axis.spans, strict=False)):
        pixels, pixels_before = len(span) * axis.upsample, len(before) * axis.upsample
        extent = min(axis.blend, pixels, pixels_before)
        for i in range(min(pixels, axis.keep)):
            blended = (position(before, pixels_before - extent + i), i / extent) if i < extent else (0.0, 1.0)
            lines.append((tile, position(span, i), *blended))
    return lines
