"""The accumulator's initial value (the bias), and its store through shared memory and a ragged TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.tools.ragged_tma import to_ragged_indices

from narrowgauge.gemm.schedule import Problem, TileCoord
from narrowgauge.runtime.compat import gluon as compat


@gluon.jit
def init_acc(
    bias: gl.tensor,
    bias_scale: gl.tensor,
    problem: Problem,
    coord: TileCoord,
    column: gl.tensor,
    WARPGROUP: gl.constexpr,
    BLOCK_N: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    acc, group = gl.zeros([64, BLOCK_N], gl.float32, MMA), coord.group
    if bias is not None:
        groups, columns = problem.groups, problem.columns
        index = gl.arange(0, BLOCK_N, gl.SliceLayout(0, MMA))
        start = bias + group.to(gl.int64) * columns + column
        # Only these bits differ between lanes. The rest compare as immediates, and so take no registers.
        lane = index & 6
        in_range = (index & ~6) < gl.where(group < groups, columns - column, 0) - lane
        values = gl.load(start + index, in_range, other=0.0)
        acc = gl.broadcast(values.to(gl.float32)[None, :], acc)[0]
        if bias_scale is not None:
            acc = acc * load_scales(bias_scale, None, problem, coord, WARPGROUP, MMA)[0][:, None]
    return acc


@gluon.jit
def load_scales(
    row_scales: gl.tensor,
    group_scales: gl.tensor,
    problem: Problem,
    coord: TileCoord,
    WARPGROUP: gl.constexpr,
    MMA: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The scales of a consumer's accumulator: one for each row, and one for the group."""
    row = coord.row + WARPGROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    in_group = coord.group < problem.groups
    row_scale, group_scale = gl.full([64], 1, gl.float32, gl.SliceLayout(1, MMA)), 1.0
    if row_scales is not None:
        row_scale = gl.load(row_scales + row, (row < coord.row_end) & in_group, other=0.0)
    if group_scales is not None:
        group_scale = gl.load(group_scales + coord.group, in_group, other=0.0)
    return row_scale, group_scale


@gluon.jit
def to_bf16(x: gl.tensor) -> gl.tensor:
    """To bfloat16, two in a register. Left to itself, LLVM gives each its own, and spills."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def make_staging(out: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """One output buffer for each consumer."""
    return gl.allocate_shared_memory(out.dtype, [2, 1, 1, out.block_shape[2], out.block_shape[3]], out.layout)


@gluon.jit
def store_acc(
    acc: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    problem: Problem,
    coord: TileCoord,
    matrix_rows: gl.tensor,
    WARPGROUP: gl.constexpr,
    N_HALF: gl.constexpr,
    K_GROUPED: gl.constexpr,
) -> None:
    """Store one 64x128 quarter of the tile at `coord`. TMA drops what lies outside the group or matrix.

    `matrix_rows` is the distance between a K-grouped output's matrices, in stored rows, if they have gaps.
    """
    rows, columns = problem.rows if matrix_rows is None else matrix_rows, problem.columns
    group, row, row_end, column = coord
    tma.store_wait(0)
    if out.block_shape[2] == 128:
        staging.reshape([128, 64]).permute((1, 0)).store(acc.to(out.dtype))
        # An empty range of rows must write nothing here either.
        height = gl.where(row < row_end, gl.minimum(columns - column, 256), 0)
        i, j, k = to_ragged_indices(
            group * (columns if matrix_rows is None else rows) + column, height, N_HALF * 128
        )
        inner = row + WARPGROUP * 64
    else:
        staging.reshape([64, 128]).store(acc.to(out.dtype))
        i, j, k = to_ragged_indices(group * rows + row if K_GROUPED else row, row_end - row, WARPGROUP * 64)
        inner = column + N_HALF * 128
    fence_async_shared()
    compat.tma_store(out, [i, j, k, inner], staging)
