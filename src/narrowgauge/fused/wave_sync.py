"""A best-effort barrier between waves of tiles, so that blocks find each other's operands in L2.

Communication delays blocks unevenly, and blocks that drift apart each fetch their operands from HBM.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import cuda

from narrowgauge.gemm.schedule import TileCoord

_TIMEOUT_NANOSECONDS = gl.constexpr(16_000)


class WaveSync(NamedTuple):
    counter: gl.tensor  # of tiles begun; it starts at zero
    tiles: gl.tensor  # or zero, not to wait at all


@gluon.jit
def wait_for_wave(wave: WaveSync, coord: TileCoord) -> None:
    """A producer's `WAIT`. It waits only briefly for the rest of its wave, so it cannot deadlock."""
    if wave.tiles > 0:
        begun = gl.atomic_add(wave.counter, 1, sem="relaxed") + 1
        wave_end = gl.minimum(gl.cdiv(begun, gl.num_programs(0)) * gl.num_programs(0), wave.tiles)
        deadline = cuda.globaltimer() + _TIMEOUT_NANOSECONDS
        while begun < wave_end:
            begun = gl.atomic_add(wave.counter, 0, sem="relaxed")
            begun = gl.where(cuda.globaltimer() > deadline, wave_end, begun)
