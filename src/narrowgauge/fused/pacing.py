"""Keeping a kernel's blocks in step, so that they find each other's operands in L2.

Couriers delay blocks unevenly, and blocks that drift apart each fetch their operands from memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import cuda

from narrowgauge.gemm.schedule import TileCoord

_PATIENCE_NANOSECONDS = gl.constexpr(16_000)


class Pace(NamedTuple):
    counter: gl.tensor  # of tiles begun; it starts at zero
    tiles: gl.tensor  # or zero, not to wait at all


@gluon.jit
def keep_pace(pace: Pace, coord: TileCoord) -> None:
    """A loader's gate. It waits only briefly for the rest of its wave, so it cannot deadlock."""
    if pace.tiles > 0:
        begun = gl.atomic_add(pace.counter, 1, sem="relaxed") + 1
        wave_end = gl.minimum(gl.cdiv(begun, gl.num_programs(0)) * gl.num_programs(0), pace.tiles)
        deadline = cuda.globaltimer() + _PATIENCE_NANOSECONDS
        while begun < wave_end:
            begun = gl.atomic_add(pace.counter, 0, sem="relaxed")
            begun = gl.where(cuda.globaltimer() > deadline, wave_end, begun)
