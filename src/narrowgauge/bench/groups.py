"""The groups that the benchmarks run on."""

import itertools
import random


def ragged_ends(rows: int, groups: int, seed: int) -> list[int]:
    """The ends of groups whose sizes vary up to threefold and fall on no boundary."""
    draws = random.Random(seed)
    shares = list(itertools.accumulate(draws.uniform(1, 3) for _ in range(groups)))
    return [round(rows * share / shares[-1]) for share in shares]
