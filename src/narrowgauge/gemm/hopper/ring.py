"""The ring of shared-memory stages between the loading warp and the two multiplying warpgroups.

A cursor is a stage and the parity of the lap. `full` completes when a stage's bytes have landed, and
`empty` when both warpgroups have finished reading it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

TILE_WIDTH = gl.constexpr(256)
# An SM's 64K registers, over three warpgroups: the loader gives up what the other two need.
LAUNCH_REGISTERS = 168
MULTIPLIER_REGISTERS = gl.constexpr(232)
LOADER_REGISTERS = gl.constexpr(40)


@gluon.jit
def make_barriers(STAGES: gl.constexpr, FILLERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=FILLERS)
        mbarrier.init(empty.index(stage), count=2)
    return full, empty


@gluon.jit
def advance(stage: gl.tensor, lap: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, lap ^ 1, lap)


@gluon.jit
def previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """Computed, not remembered: Triton 3.6 does not carry a mere copy of another variable round a loop."""
    return gl.where(stage == 0, STAGES, stage) - 1
