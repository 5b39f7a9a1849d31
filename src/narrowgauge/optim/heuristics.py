"""How a batch of matrices is iterated, as pure functions of its shape. Nothing is tuned at run time."""

from collections.abc import Sequence
from typing import NamedTuple

from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.gemm.syrk.tiles import count_pairs
from narrowgauge.optim.coefficients import Triple

WORKSPACE_BYTES = 2**30
# Zero padding changes nothing in the iteration, and lets one compiled kernel serve every shape.
_ALIGNMENT = 16
# Multiply-adds of one GEMM, below which launching it takes longer than running it.
_SMALL = 2**31
# Between restarts, the product of the steps' `a`. It is how much rounding errors can grow.
_MAX_GROWTH = 48


class IterationConfig(NamedTuple):
    steps: tuple[Triple, ...]
    backend: str
    use_syrk: bool  # or else torch's own matmuls
    custom_update: bool  # the standard iteration's third GEMM is a kernel of ours too
    # For the Gram iteration, the number of steps from each restart to the next. Empty for the standard one.
    runs: tuple[int, ...] = ()


def padded(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, _ALIGNMENT), round_up(columns, _ALIGNMENT)


def batch_size(matrices: int, rows: int, columns: int, programs: int = 1) -> int:
    """For the fewest batches that each fit the workspace, or else single matrices.

    They are even, unless other sizes take fewer waves of the SYRK kernel's `programs`.
    """
    rows, columns = padded(rows, columns)
    most = max(WORKSPACE_BYTES // (2 * (3 * rows * columns + 5 * rows * rows)), 1)
    even, tiles = ceil_div(matrices, ceil_div(matrices, most)), count_pairs(rows)

    def count_waves(size: int) -> int:
        full, rest = divmod(matrices, size)
        return full * ceil_div(size * tiles, programs) + ceil_div(rest * tiles, programs)

    return min(range(even, min(most, matrices, even + programs) + 1), key=count_waves)


def choose_config(
    matrices: int,
    rows: int,
    columns: int,
    steps: tuple[Triple, ...],
    backend: str,
    use_syrk: bool | None,
    *,
    standard: bool = False,
) -> IterationConfig:
    """For matrices that are no taller than they are wide, or else for the standard iteration."""
    if use_syrk is None:
        # With few tiles and a long K, cuBLAS uses split-K, and we do not.
        is_thin = columns > 4096 and matrices * ceil_div(rows, 64) ** 2 < 128
        use_syrk = backend != "reference" and not is_thin
    if not use_syrk:
        return IterationConfig(steps, backend, use_syrk=False, custom_update=False)
    work = matrices * rows * rows * columns
    runs = gram_runs(steps) if not standard and work > _SMALL and 2 * columns >= 3 * rows else ()
    custom_update = not runs and (work <= _SMALL or backend == "hopper")
    return IterationConfig(steps, backend, use_syrk=True, custom_update=custom_update, runs=runs)


def gram_runs(steps: Sequence[Triple]) -> tuple[int, ...]:
    """At most two steps before the first restart, and three after each. Empty if float16 will not do."""
    if any(abs(value) > _MAX_GROWTH for triple in steps for value in triple):
        return ()
    runs, growth = [0], 1.0
    for a, _, _ in steps:
        growth *= max(abs(a), 1)
        if growth > _MAX_GROWTH or runs[-1] == (2 if len(runs) == 1 else 3):
            runs, growth = [*runs, 0], max(abs(a), 1)
        runs[-1] += 1
    return tuple(runs) if max(runs) > 1 else ()
