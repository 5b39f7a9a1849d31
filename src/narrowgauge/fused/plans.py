"""How the fused products share out their tiles, as pure functions of shape."""

from narrowgauge.comm.layout import SLOT_BYTES
from narrowgauge.core.formats import BLOCK, ceil_div, round_up


def group_m(blocks: int) -> int:
    """Rows of tiles walked together, so that the tiles in work at one time read the least."""
    return 8 if blocks > 24 else 4


def count_fetchers(blocks: int) -> int:
    """These must all run at once. Not every block, since NCCL may hold some SMs while it waits for ours."""
    return blocks - blocks // 4


def courier_share(row_length: int, ranks: int, blocks: int) -> int:
    """The words of each shard that a block fetches in a round. A round brings a band's rows."""
    rows = BLOCK * ceil_div(group_m(blocks), ranks)
    return min(round_up(ceil_div(rows * row_length, count_fetchers(blocks)), 32), SLOT_BYTES // 4)


def paced_tiles(tiles: int, row_bytes: int) -> int:
    """None of them, if a tile takes little longer than waiting for the others would."""
    return tiles if row_bytes >= 4096 else 0
