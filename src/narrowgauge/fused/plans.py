"""How the fused products share out their blocks and tiles, as pure functions of shape."""

from narrowgauge.core.formats import ceil_div

# The rows of bf16 that one block fetches while another computes a tile; both times grow with K. It is only a
# model: the product waits for its rows whatever their real speed.
_ROWS_PER_TILE = 256


def band(blocks: int) -> int:
    """Rows of tiles walked together, so that the tiles in work at one time read the least."""
    return 16 if blocks > 96 else 8 if blocks > 24 else 4


def count_fetchers(blocks: int) -> int:
    """Sixteen blocks have a megabyte in flight, about what a link holds."""
    return max(min(blocks // 2, 16), 1)


def count_early_tiles(rows: int, tiles: int, blocks: int) -> int:
    """The whole waves that the other blocks compute while the fetchers work."""
    fetchers = count_fetchers(blocks)
    return min(tiles, ceil_div(rows, fetchers * _ROWS_PER_TILE) * (blocks - fetchers))
