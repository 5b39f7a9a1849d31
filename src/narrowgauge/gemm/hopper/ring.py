"""The ring of shared-memory stages between the loading warp and the two multiplying warpgroups.

A cursor is a stage and the parity of the lap. `full` completes when a stage's bytes have landed, and
`empty` when both warpgroups have finished reading it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

TILE_WIDTH = gl.constexpr(256)
# An SM's 64K registers, over three warpgroups: the loader gives up what the other two need.
LAUNCH_REGISTERS = 168
MULTIPLIER_REGISTERS = gl.constexpr(232)
LOADER_REGISTERS = gl.constexpr(40)
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_barriers(STAGES: gl.constexpr, FILLERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=FILLERS)
        mbarrier.init(empty.index(stage), count=2)
    return full, empty


@gluon.jit
def make_labels(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """For each stage, up to eight numbers about its tile, so that only the loader works them out."""
    return gl.allocate_shared_memory(gl.int32, [STAGES, 8], FLAT)


@gluon.jit
def pack_label(fields: gl.tuple) -> gl.tensor:
    slot = gl.arange(0, 8, LANES)
    label = gl.full([8], fields[len(fields) - 1], gl.int32, LANES)
    for field in gl.static_range(len(fields) - 1):
        label = gl.where(slot == field, fields[field], label)
    return label


@gluon.jit
def read_label(label: gl.shared_memory_descriptor, FIELD: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    return gl.sum(label.slice(FIELD, 1).load(gl.SliceLayout(1, MMA)), 0)


@gluon.jit
def advance(stage: gl.tensor, lap: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, lap ^ 1, lap)


@gluon.jit
def previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """Computed, not remembered: Triton 3.6 does not carry a mere copy of another variable round a loop."""
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def add_step(
    sums: gl.tensor,
    rows: gl.shared_memory_descriptor,
    columns: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
    stage: gl.tensor,
    lap: gl.tensor,
    done: gl.tensor,
    keeps_sums: gl.tensor = True,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Start adding a full stage's product to sums that are `done` deep. Returns them, and the next cursor.

    Without `keeps_sums`, the product replaces them.
    """
    running = warpgroup_mma(rows, columns, sums, use_acc=keeps_sums, is_async=True)
    # One product stays in flight, so it is the step before whose stage is now free.
    sums = warpgroup_mma_wait(1, (running,))
    mbarrier.arrive(empty.index(previous(stage, empty.shape[0])), pred=done > 0)
    stage, lap = advance(stage, lap, empty.shape[0])
    return sums, stage, lap
