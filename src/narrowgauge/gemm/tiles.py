"""Tile choice, as pure functions of shape and device. Nothing is tuned at run time."""

from typing import NamedTuple

from narrowgauge.core.formats import ceil_div

HOPPER_SHARED_BYTES = 227 * 1024
HOPPER_STAGE_BYTES = (128 + 256) * 128
_HOPPER_SCALES_AND_BARRIERS = 3 * 1024
_STEPS_PER_LAUNCH = 1280
# In an FP8 product by rows whose sums have this many panels, programs wait for each other between waves.
# Short sums would lose by it, and a weight gradient's differ in length.
LOCKSTEP_STEPS = 32


class HopperTiles(NamedTuple):
    """Tiles are always 128x256, the most that two warpgroups' registers hold."""

    stages: int
    band: int  # rows of tiles that are walked together


class PortableTiles(NamedTuple):
    width: int  # at most 128, so that a tile meets one square block of scales
    warps: int
    stages: int
    band: int


def hopper_tiles(out_element_bytes: int) -> HopperTiles:
    """As many stages as fit beside the buffers that the output leaves through."""
    free = HOPPER_SHARED_BYTES - _HOPPER_SCALES_AND_BARRIERS - 2 * 64 * 128 * out_element_bytes
    return HopperTiles(stages=free // HOPPER_STAGE_BYTES, band=16)


def hopper_shares(tiles: int, programs: int, steps: int) -> list[tuple[int, int]]:
    """The first tile and the end of each launch, for programs that do not wait for each other.

    In a long launch the programs drift apart, until they no longer find each other's operands in L2.
    """
    waves = ceil_div(tiles, max(programs, 1))
    if waves * steps <= 3 * _STEPS_PER_LAUNCH:
        return [(0, tiles)]
    share = programs * max(_STEPS_PER_LAUNCH // steps, 1)
    return [(first, min(first + share, tiles)) for first in range(0, tiles, share)]


def portable_tiles(arch: int) -> PortableTiles:
    """Cards other than the data-centre Hoppers and Blackwells may have only 99 KiB of shared memory."""
    if arch in (90, 100, 103):
        return PortableTiles(width=128, warps=8, stages=4, band=16)
    return PortableTiles(width=64, warps=8, stages=3, band=8)
