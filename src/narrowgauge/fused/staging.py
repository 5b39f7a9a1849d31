"""For collectives with a prologue: they compute what they publish, and so always stage it."""

import dataclasses
import functools

import triton
import triton.language as tl

from narrowgauge.comm import traffic
from narrowgauge.comm.kernels import rounds, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Chunks
from narrowgauge.comm.symmetric import heuristics
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import round_up

# With more in a tile, the operands of a few float32 sums would spill.
_MAX_ELEMENTS = 4096


@triton.jit
def compute_and_gather(
    channel: Channel,
    operands: tl.tuple,
    PROLOGUE: tl.constexpr,
    schedule: Rounds,
    target: Chunks,
    CONFIG: tl.constexpr,
) -> Channel:
    """Fill chunk r of `target` with the tiles that `PROLOGUE(operands, tile, CONFIG)` returns on rank r."""
    for first in range(
        tl.program_id(0) * schedule.length, schedule.tiles, tl.num_programs(0) * schedule.length
    ):
        end = tl.minimum(first + schedule.length, schedule.tiles)
        for tile in range(first, end):
            own = rounds.staged_tile(channel, 1, channel.rank, tile - first, CONFIG)
            tiles.store_staged(own, target, 0, tile, PROLOGUE(operands, tile, CONFIG), CONFIG)
        channel = rounds.gather_results(channel, target, first, end, target, tiles.store, CONFIG)
    return channel


@functools.cache
def choose_config(
    ranks: int, item_bytes: int, is_aligned: bool, width: int = 128
) -> heuristics.CollectiveConfig:
    """An all-gather's tiles, but small enough to compute on."""
    config = heuristics.choose_config(ranks, item_bytes, is_aligned=is_aligned, width=width)
    block_rows = max(min(config.block_rows, _MAX_ELEMENTS // (1 if is_aligned else 2) // width), 1)
    return dataclasses.replace(
        config, block_rows=block_rows, tile_bytes=round_up(block_rows * width * item_bytes, 128)
    )


def _count_bytes(
    transport: Symmetric,
    kernel: object,
    arguments: object,
    tag: int,
    tile_rows: int,
    config: heuristics.CollectiveConfig,
    *_: object,
) -> int:
    """Each peer takes one chunk, in whole rows of tiles."""
    return tile_rows * config.tile_bytes // config.block_rows * (transport.ranks - 1)


@traffic.counted(_count_bytes)
def launch(
    transport: Symmetric,
    kernel: triton.KernelInterface,
    arguments: tuple[object, ...],
    tag: int,
    tile_rows: int,
    config: heuristics.CollectiveConfig,
    *constants: object,
) -> None:
    """After `arguments`, the kernel takes the state, the tag, the fields of `Rounds`, and the config."""
    space = transport.workspace
    schedule = heuristics.schedule_rounds(config, tile_rows, space.blocks, True)
    arguments += (space.state, tag, schedule.tiles, schedule.round_length)
    transport.launch_tiles(kernel, schedule.programs, arguments, config, *constants)
