"""Laying out a tape's temporaries in one allocation. Those that are never in use together share memory."""

from collections.abc import Mapping
from typing import NamedTuple

from narrowgauge.core.formats import round_up

_ALIGNMENT = 512  # as torch's allocator gives


class Life(NamedTuple):
    size: int
    # The launches that use it first and last.
    first: int
    last: int

    def meets(self, other: "Life") -> bool:
        return self.first <= other.last and other.first <= self.last


def lay_out(lives: Mapping[int, Life]) -> tuple[dict[int, int], int]:
    """Each temporary's offset, and the bytes for all. From the largest down, each takes the lowest gap."""
    spans: dict[int, tuple[int, int]] = {}
    for name, life in sorted(lives.items(), key=lambda item: -item[1].size):
        start, size = 0, round_up(life.size, _ALIGNMENT)
        for taken, end in sorted(span for other, span in spans.items() if life.meets(lives[other])):
            if start + size <= taken:
                break
            start = max(start, end)
        spans[name] = (start, start + size)
    total = max((end for _, end in spans.values()), default=0)
    return {name: start for name, (start, _) in spans.items()}, total
