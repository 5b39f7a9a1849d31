"""The size and number of SYRK's tiles, as pure functions of shape and device."""

from narrowgauge.core.formats import ceil_div


def count_triangle(size: int, block: int) -> int:
    blocks = ceil_div(size, block)
    return blocks * (blocks + 1) // 2


def count_pairs(size: int) -> int:
    """The tiles of `locate_pair`, in one matrix."""
    return ceil_div(count_triangle(size, 128), 2)


def portable_block(matrices: int, size: int, multiprocessors: int) -> int:
    """Large tiles read less, but only pay once they fill the chip."""
    return 128 if size > 64 and matrices * count_triangle(size, 128) >= multiprocessors else 64


def suits_pairs(matrices: int, size: int, multiprocessors: int) -> bool:
    return size > 256 and 2 * matrices * count_pairs(size) >= multiprocessors
