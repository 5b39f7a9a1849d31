"""The choice of tiles, rounds and algorithm, as pure functions of what all ranks agree on."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.runtime.launch import constants

WARPS = 16
# What a block loads at once, from all ranks together. It is enough to keep the memory busy.
_BYTES_IN_FLIGHT = 2**16
# What a block stages between barriers. More would hide them better, but fall out of L2.
_ROUND_BYTES = 2**17
# For a symmetric input: what a block reduces between two-shot's barriers, or else its tiles in a round.
_RESULT_BYTES, _TILES_IN_PLACE = 2**16, 8
# Up to this size, two-shot's extra barrier costs more than one-shot's extra reads.
_ONE_SHOT_BYTES = 2**21


@dataclass(frozen=True)
class CollectiveConfig:
    """A kernel's compile-time parameters."""

    ranks: int
    chunks: int  # that a rank publishes: one for all peers, or one for each
    block_rows: int
    block_cols: int
    vector: int  # contiguous elements in a thread
    tile_bytes: int
    op: str | None
    two_shot: bool
    wire: str | None
    native: bool

    @property
    def each_rank(self) -> tl.tuple:
        return constants(self.ranks)


class RoundSchedule(NamedTuple):
    programs: int
    tiles: int
    round_length: int


def is_two_shot(ranks: int, size_bytes: int, wire: str | None) -> bool:
    return wire is not None or (ranks > 2 and ranks * size_bytes > _ONE_SHOT_BYTES)


@functools.cache
def choose_config(
    ranks: int,
    item_bytes: int,
    *,
    scatters: bool = False,
    op: str | None = None,
    two_shot: bool = False,
    wire: str | None = None,
    native: bool = True,
    is_aligned: bool = True,
    width: int = 128,
) -> CollectiveConfig:
    """Without alignment each element is a load of its own, so tiles are smaller."""
    width = width if wire is None else WIRES[wire].length
    elements = _BYTES_IN_FLIGHT // item_bytes if is_aligned else _BYTES_IN_FLIGHT // 8
    block_rows = max((elements >> (max(ranks, 2) - 1).bit_length()) // width, 1)
    row_bytes = width * item_bytes if wire is None else WIRES[wire].block_bytes
    chunks, vector = ranks if scatters or two_shot else 1, min(16 // item_bytes, width)
    tile_bytes = round_up(block_rows * row_bytes, 128)
    return CollectiveConfig(ranks, chunks, block_rows, width, vector, tile_bytes, op, two_shot, wire, native)


def longest_round(config: CollectiveConfig, is_staged: bool = True) -> int:
    if not is_staged:
        return max(_RESULT_BYTES // config.tile_bytes, 1) if config.two_shot else _TILES_IN_PLACE
    budget = layout.BUFFER_BYTES if config.two_shot and config.wire else _ROUND_BYTES
    return max(budget // (config.chunks * config.tile_bytes), 1)


def schedule_rounds(config: CollectiveConfig, tile_rows: int, blocks: int, is_staged: bool) -> RoundSchedule:
    """`tile_rows` are a chunk's, or in two-shot the whole tensor's. Rounds are balanced over the blocks."""
    tiles = max(ceil_div(tile_rows, config.block_rows * (config.ranks if config.two_shot else 1)), 1)
    length = ceil_div(tiles, blocks * ceil_div(tiles, blocks * longest_round(config, is_staged)))
    return RoundSchedule(min(blocks, ceil_div(tiles, length)), tiles, length)
