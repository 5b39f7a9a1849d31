"""Dynamic tile scheduling: a program's first tile is its own, and it draws a ticket for each later one.

So a program that starts late, because another stream held its SM, does one tile and not its whole share.
A tile's result does not depend on who computes it. The counter is zero before and after every launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.gemm.hopper.pipeline import LANES

# A wave cannot complete unless all programs are resident, so after this many timeouts one stops waiting.
MAX_TIMEOUTS, _MAX_POLLS = gl.constexpr(3), gl.constexpr(40)


@gluon.jit
def request(counter: gl.tensor) -> gl.tensor:
    """The producer warp calls this once for each tile. Nothing waits for the answer until `take`."""
    lane = gl.arange(0, 32, LANES)
    return gl.atomic_add(counter + 0 * lane, gl.full([32], 1, gl.int32, LANES), lane == 0, sem="relaxed")


@gluon.jit
def take(counter: gl.tensor, requested: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """The ticket, of a launch with so many tiles. Its tile is that many after the programs' first ones."""
    ticket = gl.sum(gl.where(gl.arange(0, 32, LANES) == 0, requested, 0), 0)
    if ticket == tiles - 1:
        gl.store(counter, 0)
    return ticket


@gluon.jit
def sync_wave(counter: gl.tensor, ticket: gl.tensor, tiles: gl.tensor, timeouts_left: gl.tensor) -> gl.tensor:
    """Wait until every program has begun a tile of this wave. Returns the timeouts that are left.

    Neighbouring SMs that ask L2 for the same operand at the same moment share one response. Left alone,
    programs drift apart, which costs a card at its power limit about 4%. No result depends on this wait.
    """
    programs = gl.num_programs(0)
    wave_end = (ticket // programs + 1) * programs
    # The first wave starts together, and the last one clears the counter.
    if (ticket >= programs) & (wave_end < tiles) & (timeouts_left > 0):
        polls = gl.to_tensor(0)
        while (polls < _MAX_POLLS) & (_peek(counter) < wave_end):
            polls += 1
        timeouts_left -= (polls == _MAX_POLLS).to(gl.int32)
    return timeouts_left


@gluon.jit
def _peek(counter: gl.tensor) -> gl.tensor:
    return gl.load(counter, volatile=True)
