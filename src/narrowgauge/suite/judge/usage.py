"""What one rank's call used: library collectives, our kernels, and bytes sent to other ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Usage:
    collectives: set[str] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    # The library collectives in order, by their group's name and ranks.
    sequences: dict[tuple[str, tuple[int, ...]], list[str]] = field(default_factory=dict)
    sent: int | None = None
    # Whether more may have gone where it cannot be counted.
    is_partial: bool = False
    # Inside a collective whose bytes are counted already.
    is_inside: bool = False

    def add(self, size: int) -> None:
        if not self.is_inside:
            self.sent = (self.sent or 0) + size


def find_unmatched(by_rank: Sequence[Usage]) -> str | None:
    """In words, the first library collective that a rank began and another of its group did not."""
    for key in sorted({key for usage in by_rank for key in usage.sequences}):
        ranks = key[1]
        turns = itertools.zip_longest(*(by_rank[rank].sequences.get(key, []) for rank in ranks))
        for number, names in enumerate(turns, 1):
            if len(set(names)) > 1:
                each = (
                    f"{name or 'missing'} on rank {rank}" for rank, name in zip(ranks, names, strict=True)
                )
                return f"a group's collective number {number} is {', '.join(each)}"
    return None


def bytes_leaving(name: str, size: int, ranks: int, is_source: bool = False) -> int:
    """The least that a collective must send for an input of `size` bytes, whichever algorithm carries it."""
    if name in ("all_gather", "broadcast"):
        return size * (ranks - 1) if is_source or name == "all_gather" else 0
    return (size - size // ranks) * (2 if name == "all_reduce" else 1)
