"""A best-effort grid barrier between the waves of a persistent GEMM.

Neighbouring SMs that ask L2 for the same operand at the same moment share one response. Left alone, programs
drift apart, and that traffic costs a card at its power limit about 3%. No result depends on this wait.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# The barrier cannot complete unless all programs are resident, which fails when a collective holds some SMs.
# A wait times out after 20,000 cycles, and after this many timeouts a program stops waiting.
MAX_TIMEOUTS = gl.constexpr(3)

# The counter is a global of the compiled module, so no call has to allocate or clear it. Each wave adds one
# for every SM, so between launches it is a multiple of their number. It wraps after 1,024 waves.
_GRID_BARRIER = gl.constexpr("""{
    .global .align 4 .u32 arrivals;
    .reg .pred go;
    .reg .u32 lane, last, seen, first, start, waited;
    mov.u32 $0, $2;
    mov.u32 lane, %laneid;
    setp.ne.u32 go, lane, 0;
    @go bra DONE;
    mad.lo.s32 last, $1, 1024, -1;
    atom.relaxed.gpu.global.inc.u32 seen, [arrivals], last;
    setp.eq.u32 go, $0, 0;
    @go bra DONE;
    div.u32 first, seen, $1;
    mul.lo.u32 first, first, $1;
    mov.u32 start, %clock;
WAIT:
    ld.relaxed.gpu.global.u32 seen, [arrivals];
    sub.u32 seen, seen, first;
    setp.ge.u32 go, seen, $1;
    @go bra DONE;
    mov.u32 waited, %clock;
    sub.u32 waited, waited, start;
    setp.lt.u32 go, waited, 20000;
    @go bra WAIT;
    sub.u32 $0, $0, 1;
DONE:
    shfl.sync.idx.b32 $0, $0, 0, 31, -1;
}""")


@gluon.jit
def sync_wave(tile: gl.tensor, tiles: gl.tensor, timeouts_left: gl.tensor) -> gl.tensor:
    """One warp of each program calls this before each tile. Returns the timeouts that are left."""
    programs = gl.num_programs(0)
    # The first wave starts together, and the last may have no tile for some programs.
    if (tile >= programs) & (tile - gl.program_id(0) + programs <= tiles):
        timeouts_left = gl.inline_asm_elementwise(
            _GRID_BARRIER, "=r,r,r", [programs, timeouts_left], gl.int32, is_pure=False, pack=1
        )
    return timeouts_left
