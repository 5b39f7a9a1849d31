"""Starting a product while the kernel before it in the stream is still fetching its rows.

That kernel keeps LANES counters, whose least is the number of rows that every shard has so far. It has a
deadline, and raises them however it ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.gemm.schedule import PROGRESS_LANES, Place, Problem

_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def await_rows(progress: gl.tensor, problem: Problem, place: Place) -> None:
    if progress is not None:
        needed, there = place.row_end - place.row // problem.rows * problem.rows, 0
        lanes = gl.arange(0, PROGRESS_LANES, _LANES)
        while there < needed:
            there = gl.min(gl.atomic_add(progress + lanes, lanes * 0, sem="acquire"), 0)
        # The rows were written by ordinary stores, and TMA will read them.
        gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def await_fetcher(progress: gl.tensor) -> None:
    """What follows in the stream waits only for this kernel, so it must not end first."""
    if progress is not None:
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
