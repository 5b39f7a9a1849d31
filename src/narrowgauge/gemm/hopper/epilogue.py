"""How sums start (from the bias) and how they leave (through shared memory and a ragged TMA store)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.tools.ragged_tma import to_ragged_indices

from narrowgauge.gemm.schedule import Place, Problem
from narrowgauge.runtime.compat import gluon as copies


@gluon.jit
def initial_sums(
    bias: gl.tensor,
    problem: Problem,
    group: gl.tensor,
    column: gl.tensor,
    WIDTH: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    sums = gl.zeros([64, WIDTH], gl.float32, MMA)
    if bias is not None:
        groups, columns = problem.groups, problem.columns
        index = gl.arange(0, WIDTH, gl.SliceLayout(0, MMA))
        start = bias + group.to(gl.int64) * columns + column
        values = gl.load(start + index, index < gl.where(group < groups, columns - column, 0), other=0.0)
        sums = gl.broadcast(values.to(gl.float32)[None, :], sums)[0]
    return sums


@gluon.jit
def load_factors(
    row_factors: gl.tensor,
    group_factors: gl.tensor,
    problem: Problem,
    place: Place,
    HALF: gl.constexpr,
    MMA: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """What a warpgroup's sums are multiplied by: for each row, and for the group."""
    row = place.row + HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    in_group = place.group < problem.groups
    by_row, by_group = gl.full([64], 1, gl.float32, gl.SliceLayout(1, MMA)), 1.0
    if row_factors is not None:
        by_row = gl.load(row_factors + row, (row < place.row_end) & in_group, other=0.0)
    if group_factors is not None:
        by_group = gl.load(group_factors + place.group, in_group, other=0.0)
    return by_row, by_group


@gluon.jit
def make_staging(out: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """One buffer for each warpgroup."""
    return gl.allocate_shared_memory(out.dtype, [2, 1, 1, out.block_shape[2], out.block_shape[3]], out.layout)


@gluon.jit
def write(
    sums: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    problem: Problem,
    place: Place,
    HALF: gl.constexpr,
    SIDE: gl.constexpr,
    BY_DEPTH: gl.constexpr,
) -> None:
    """Store one 64x128 quarter of the tile at `place`. TMA drops what lies outside the group or matrix."""
    rows, columns = problem.rows, problem.columns
    group, row, row_end, column = place
    tma.store_wait(0)
    if out.block_shape[2] == 128:
        staging.reshape([128, 64]).permute((1, 0)).store(sums.to(out.dtype))
        # An empty range of rows must write nothing here either.
        height = gl.where(row < row_end, gl.minimum(columns - column, 256), 0)
        i, j, k = to_ragged_indices(group * columns + column, height, SIDE * 128)
        inner = row + HALF * 64
    else:
        staging.reshape([64, 128]).store(sums.to(out.dtype))
        i, j, k = to_ragged_indices(group * rows + row if BY_DEPTH else row, row_end - row, HALF * 64)
        inner = column + SIDE * 128
    fence_async_shared()
    copies.tma_store(out, [i, j, k, inner], staging)
