"""What one rank's call used: library collectives, our kernels, and bytes sent to other ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from narrowgauge.comm.traffic import Meter


@dataclass
class Usage(Meter):
    collectives: set[str] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    # The library collectives in order, by their group's name and ranks.
    sequences: dict[tuple[str, tuple[int, ...]], list[str]] = field(default_factory=dict)
    host_reads: list[str] = field(default_factory=list)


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
