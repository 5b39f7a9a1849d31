"""Tile choice, as pure functions of shape and device. Nothing is tuned at run time."""

from typing import NamedTuple

HOPPER_SHARED_BYTES = 227 * 1024
HOPPER_STAGE_BYTES = (128 + 256) * 128
_HOPPER_SCALES_AND_BARRIERS = 3 * 1024
# An M-grouped FP8 GEMM with at least this many K-blocks synchronizes its programs between waves. A short K
# would lose by it, and a K-grouped GEMM's tiles differ in length.
LOCKSTEP_K_BLOCKS = 32


class HopperTiles(NamedTuple):
    """Tiles are always 128x256, the most that two warpgroups' registers hold."""

    stages: int
    group_m: int  # tile rows that the scheduler visits together


class PortableTiles(NamedTuple):
    block_n: int  # at most 128, so that a tile meets one 128x128 block's scale
    warps: int
    stages: int
    group_m: int


def hopper_tiles(out_element_bytes: int) -> HopperTiles:
    """As many pipeline stages as fit beside the epilogue's staging buffers."""
    free = HOPPER_SHARED_BYTES - _HOPPER_SCALES_AND_BARRIERS - 2 * 64 * 128 * out_element_bytes
    return HopperTiles(stages=free // HOPPER_STAGE_BYTES, group_m=16)


def portable_tiles(arch: int) -> PortableTiles:
    """Cards other than the data-centre Hoppers and Blackwells may have only 99 KiB of shared memory."""
    if arch in (90, 100, 103):
        return PortableTiles(block_n=128, warps=8, stages=4, group_m=16)
    return PortableTiles(block_n=64, warps=8, stages=3, group_m=8)
