"""Tile choice, as pure functions of shape and device. Nothing is tuned at run time."""

from typing import NamedTuple

from narrowgauge.core.formats import ceil_div

HOPPER_SHARED_BYTES = 227 * 1024
# What two 128x128 FP8 tiles cost, over one of 128x256.
_NARROW_COST = 1.25
_HOPPER_STAGE_EXTRA_BYTES = 640  # scales, barriers and tile coordinates
# An M-grouped FP8 GEMM with at least this many K-blocks synchronizes its programs between waves. A short K
# would lose by it, and a K-grouped GEMM's tiles differ in length.
LOCKSTEP_K_BLOCKS = 32


class HopperTiles(NamedTuple):
    stages: int
    group_m: int  # tile rows that the scheduler visits together


class PortableTiles(NamedTuple):
    block_n: int  # at most 128, so that a tile meets one 128x128 block's scale
    warps: int
    stages: int
    group_m: int


def fp8_block_n(columns: int, row_tiles: int | None, programs: int) -> int:
    """256 is the most that two warpgroups' registers hold. 128 wins where it pads less, or fills more SMs.

    `row_tiles` is None if it follows the token count, which must not choose the kernel.
    """

    def cost(block_n: int) -> int:
        tiles = ceil_div(columns, block_n)
        return block_n * (tiles if row_tiles is None else ceil_div(row_tiles * tiles, programs))

    return 128 if _NARROW_COST * cost(128) < cost(256) else 256


def hopper_tiles(out_element_bytes: int, block_n: int = 256) -> HopperTiles:
    """As many pipeline stages as fit beside the epilogue's staging buffers."""
    free = HOPPER_SHARED_BYTES - 2 * 64 * 128 * out_element_bytes
    return HopperTiles(stages=free // ((128 + block_n) * 128 + _HOPPER_STAGE_EXTRA_BYTES), group_m=16)


def portable_tiles(arch: int) -> PortableTiles:
    """Cards other than the data-centre Hoppers and Blackwells may have only 99 KiB of shared memory."""
    if arch in (90, 100, 103):
        return PortableTiles(block_n=128, warps=8, stages=4, group_m=16)
    return PortableTiles(block_n=64, warps=8, stages=3, group_m=8)
