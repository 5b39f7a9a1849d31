"""The shared-memory pipeline between the producer warp and the two consumer warpgroups.

Pipeline state is (stage, mbarrier phase). A stage's `full` barrier completes when its bytes have landed, and
its `empty` barrier when both consumers have finished reading it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

BLOCK_N = gl.constexpr(256)
# An SM's 64K registers, over three warpgroups: the producer gives up what the consumers need.
LAUNCH_REGISTERS = 168
CONSUMER_REGISTERS = gl.constexpr(232)
PRODUCER_REGISTERS = gl.constexpr(40)
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=ARRIVALS)
        mbarrier.init(empty.index(stage), count=2)
    return full, empty


@gluon.jit
def make_tile_info(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Up to eight integers about each stage's tile, so that only the producer runs the tile scheduler."""
    return gl.allocate_shared_memory(gl.int32, [STAGES, 8], FLAT)


@gluon.jit
def pack_tile_info(fields: gl.tuple) -> gl.tensor:
    index = gl.arange(0, 8, LANES)
    info = gl.full([8], fields[len(fields) - 1], gl.int32, LANES)
    for field in gl.static_range(len(fields) - 1):
        info = gl.where(index == field, fields[field], info)
    return info


@gluon.jit
def read_tile_info(info: gl.shared_memory_descriptor, FIELD: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    return gl.sum(info.slice(FIELD, 1).load(gl.SliceLayout(1, MMA)), 0)


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """A value that all lanes share. Once ptxas knows so, it keeps what depends on it in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """32-bit `x`, at no cost. LLVM moves neither what computes it past this point, nor its uses before it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """Computed, not remembered: Triton 3.6 does not carry a mere copy of another variable round a loop."""
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def mma_step(
    acc: gl.tensor,
    a_tile: gl.shared_memory_descriptor,
    b_tile: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
    stage: gl.tensor,
    phase: gl.tensor,
    k_offset: gl.tensor,
    use_acc: gl.tensor = True,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Issue a full stage's WGMMA, at `k_offset` along K. Returns the accumulator and the next state.

    Without `use_acc`, the result overwrites the accumulator.
    """
    in_flight = warpgroup_mma(a_tile, b_tile, acc, use_acc=use_acc, is_async=True)
    # One WGMMA stays in flight, so it is the previous stage that is now free.
    acc = warpgroup_mma_wait(1, (in_flight,))
    mbarrier.arrive(empty.index(previous(stage, empty.shape[0])), pred=k_offset > 0)
    stage, phase = advance(stage, phase, empty.shape[0])
    return acc, stage, phase
