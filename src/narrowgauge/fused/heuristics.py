"""The fused GEMMs' scheduling choices, as pure functions of shape."""

from narrowgauge.comm.layout import BUFFER_BYTES
from narrowgauge.core.formats import BLOCK, ceil_div, round_up


def group_m(blocks: int) -> int:
    """The GROUP_M with which one wave of tiles reads the least."""
    return 8 if blocks > 24 else 4


def count_fetchers(blocks: int) -> int:
    """These blocks must be co-resident. Not all, since NCCL may hold some SMs while it waits for ours."""
    return blocks - blocks // 4


def fetch_words(row_length: int, ranks: int, blocks: int) -> int:
    """The words of each shard that a block fetches in a round. A round brings GROUP_M tile rows."""
    rows = BLOCK * ceil_div(group_m(blocks), ranks)
    return min(round_up(ceil_div(rows * row_length, count_fetchers(blocks)), 32), BUFFER_BYTES // 4)


def synced_tiles(tiles: int, row_bytes: int) -> int:
    """The tiles that wait for their wave: none, if a tile takes little longer than the wait would."""
    return tiles if row_bytes >= 4096 else 0
