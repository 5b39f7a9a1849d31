"""The bfloat16 GEMM: the FP8 kernel's tiles and warp roles, with WGMMA accumulating in place.

WGMMA takes bfloat16 operands K-major or MN-major, so nothing is transposed or padded beforehand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait
from triton.tools.ragged_tma import to_ragged_indices

from narrowgauge.gemm.hopper import low_rank, tickets
from narrowgauge.gemm.hopper.epilogue import init_acc, load_scales, make_staging, store_acc
from narrowgauge.gemm.hopper.pipeline import (
    BLOCK_N,
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    advance,
    make_barriers,
    make_tile_info,
    mma_step,
    pack_tile_info,
    previous,
    read_tile_info,
    uniform,
)
from narrowgauge.gemm.schedule import Problem, TileCoord, count_tiles, k_range, tile_coord
from narrowgauge.runtime.compat import gluon as compat

BLOCK_K = gl.constexpr(64)
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_HALF = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit
def make_pipeline(a: tma.tensor_descriptor, b: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.tuple:
    """The shape of `b`'s TMA box says whether it is K-major or N-major."""
    full, empty = make_barriers(STAGES, 1)
    a_tiles = gl.allocate_shared_memory(
        a.dtype, [2 * STAGES, 1, a.block_shape[1], a.block_shape[2], 64], a.layout
    )
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, 1, 1, b.block_shape[2], b.block_shape[3]], b.layout)
    return a_tiles, b_tiles, full, empty


@gluon.jit
def producer(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: gl.tuple,
    wait_args: gl.tuple,
    WAIT: gl.constexpr,
    GROUP_M: gl.constexpr,
    K_GROUPED: gl.constexpr,
    STRIPS: gl.constexpr,
    low: gl.tuple = None,
    counter: gl.tensor = None,
    tile_info: gl.shared_memory_descriptor = None,
) -> None:
    """`WAIT(wait_args, coord)`, if given, blocks until a tile's rows of `a` may be loaded.

    With STRIPS > 1, `a` is a stack of that many matrices, and a tile takes BLOCK_M / STRIPS rows of each.
    Without a `counter` of tickets, the programs take the tiles in turn.
    """
    gl.static_assert((counter is None) == (tile_info is None), "only ticketed tiles are announced")
    pipeline, problem, k = work
    a_tiles, b_tiles, full, empty = pipeline
    stage, phase = 0, 1
    tile, end = gl.program_id(0), count_tiles(problem, BLOCK_N, K_GROUPED)
    while tile < end:
        if counter is not None:
            requested = tickets.request(counter)
        coord = tile_coord(tile, problem, BLOCK_N, GROUP_M, K_GROUPED)
        if WAIT is not None:
            WAIT(wait_args, coord)
        group, row, _, column = coord
        start, length = k_range(problem, group, k, K_GROUPED, False)
        if counter is None:
            tile += gl.num_programs(0)
        else:
            # A tile's coordinates travel with its first stage, so even an empty sum needs one.
            tile = gl.num_programs(0) + tickets.take(counter, requested, end)
            mbarrier.wait(empty.index(stage), phase)
            tile_info.index(stage).store(pack_tile_info((group, row, coord.row_end, column, length, tile)))
            if length == 0:
                mbarrier.arrive(full.index(stage))
                stage, phase = advance(stage, phase, full.shape[0])
        for k0 in range(0, length, BLOCK_K):
            mbarrier.wait(empty.index(stage), phase)
            ready = full.index(stage)
            mbarrier.expect(ready, 2 * a.block_type.nbytes + b.block_type.nbytes)
            if K_GROUPED:
                # Ragged descriptors read the rows past the group's end as zeros.
                r0, r1, r2 = to_ragged_indices(start, length, k0)
                a_top, a_bottom, b_box = (r0, r1, r2, row), (r0, r1, r2, row + 64), (r0, r1, r2, column)
            else:
                a_top = (0, 0, row // STRIPS, k0)
                a_bottom = (0, 0, row + 64, k0) if STRIPS == 1 else (0, STRIPS // 2, row // STRIPS, k0)
                b_box = (0, group, k0, column) if b.block_shape[2] == BLOCK_K else (0, group, column, k0)
            compat.tma_load(a, a_top, ready, a_tiles.index(2 * stage))
            compat.tma_load(a, a_bottom, ready, a_tiles.index(2 * stage + 1))
            compat.tma_load(b, b_box, ready, b_tiles.index(stage))
            stage, phase = advance(stage, phase, full.shape[0])
        if low is not None:
            for block in range(low_rank.count_blocks(low)):
                mbarrier.wait(empty.index(stage), phase)
                low_rank.load_block(low, a_tiles, b_tiles, full, stage, coord, block)
                stage, phase = advance(stage, phase, full.shape[0])


@gluon.jit
def mainloop(
    acc: gl.tensor,
    pipeline: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    length: gl.tensor,
    K_GROUPED: gl.constexpr,
    WARPGROUP: gl.constexpr,
    low: gl.tuple = None,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One consumer's loop over a tile's K-blocks, or over those of its low-rank term."""
    a_tiles, b_tiles, full, empty = pipeline
    for k0 in range(0, length, BLOCK_K):
        mbarrier.wait(full.index(stage), phase)
        if low is not None:
            a_tile, b_rows = low_rank.read_block(low, a_tiles, b_tiles, stage, full.shape[0], WARPGROUP)
            b_tile = b_rows.permute((1, 0))
        else:
            a_tile = a_tiles.index(2 * stage + WARPGROUP).reshape([64, 64])
            if b_tiles.shape[3] == BLOCK_K:
                b_tile = b_tiles.index(stage).reshape([BLOCK_K, BLOCK_N])
            else:
                b_tile = b_tiles.index(stage).reshape([BLOCK_N, BLOCK_K]).permute((1, 0))
        a_operand = a_tile.permute((1, 0)) if K_GROUPED else a_tile
        acc, stage, phase = mma_step(acc, a_operand, b_tile, empty, stage, phase, k0)
    acc = warpgroup_mma_wait(0, (acc,))
    mbarrier.arrive(empty.index(previous(stage, full.shape[0])), pred=length > 0)
    return acc, stage, phase


@gluon.jit
def _receive_tile(
    pipeline: gl.tuple, tile_info: gl.shared_memory_descriptor, stage: gl.tensor, phase: gl.tensor
) -> gl.tuple:
    """A tile's coordinates and K, the next tile, and the pipeline's state."""
    _, _, full, empty = pipeline
    mbarrier.wait(full.index(stage), phase)
    info = [uniform(read_tile_info(tile_info.index(stage), field, MMA)) for field in (0, 1, 2, 3, 4, 5)]
    group, row, row_end, column, length, following = info
    # An empty sum's stage is passed without a branch, behind which ptxas would serialize the WGMMAs.
    mbarrier.arrive(empty.index(stage), pred=length == 0)
    next_stage, next_phase = advance(stage, phase, full.shape[0])
    stage, phase = gl.where(length == 0, next_stage, stage), gl.where(length == 0, next_phase, phase)
    return TileCoord(group, row, row_end, column), length, following, stage, phase


@gluon.jit
def consumer(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    row_scales: gl.tensor,
    group_scales: gl.tensor,
    bias: gl.tensor,
    work: gl.tuple,
    GROUP_M: gl.constexpr,
    K_GROUPED: gl.constexpr,
    WARPGROUP: gl.constexpr,
    bias_scale: gl.tensor = None,
    matrix_rows: gl.tensor = None,
    low: gl.tuple = None,
    tile_info: gl.shared_memory_descriptor = None,
) -> None:
    SCALED: gl.constexpr = row_scales is not None or group_scales is not None
    pipeline, problem, k = work
    stage, phase = 0, 0
    tile, end = gl.program_id(0), count_tiles(problem, BLOCK_N, K_GROUPED)
    while tile < end:
        if tile_info is None:
            coord = tile_coord(tile, problem, BLOCK_N, GROUP_M, K_GROUPED)
            length = k_range(problem, coord.group, k, K_GROUPED, False)[1]
            tile += gl.num_programs(0)
        else:
            coord, length, tile, stage, phase = _receive_tile(pipeline, tile_info, stage, phase)
        if SCALED:
            # Loaded now, so that the main loop hides the latency.
            row_scale, group_scale = load_scales(row_scales, group_scales, problem, coord, WARPGROUP, MMA)
        acc = init_acc(
            None if SCALED else bias, bias_scale, problem, coord, coord.column, WARPGROUP, BLOCK_N, MMA
        )
        acc, stage, phase = mainloop(acc, pipeline, stage, phase, length, K_GROUPED, WARPGROUP)
        if SCALED:
            acc = acc * row_scale[:, None] * group_scale
        if low is not None:
            length = low_rank.count_blocks(low) * BLOCK_K
            acc, stage, phase = mainloop(acc, pipeline, stage, phase, length, False, WARPGROUP, low)
        halves = gl.split(acc.reshape([64, 2, 128]).permute((0, 2, 1)))
        for side in gl.static_range(2):
            half = gl.convert_layout(halves[side], _HALF, assert_trivial=True)
            if SCALED and bias is not None:
                # Half at a time, which is what the registers hold.
                half += init_acc(
                    bias, bias_scale, problem, coord, coord.column + 128 * side, WARPGROUP, 128, _HALF
                )
            store_acc(half, out, staging, problem, coord, matrix_rows, WARPGROUP, side, K_GROUPED)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["k", "bias_scale", "matrix_rows", "counter", "groups", "rows", "columns"])
def hopper_bf16_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    k: gl.tensor,
    row_scales: gl.tensor,
    group_scales: gl.tensor,
    bias: gl.tensor,
    bias_scale: gl.tensor,
    low_left: tma.tensor_descriptor,
    low_right: tma.tensor_descriptor,
    matrix_rows: gl.tensor,
    counter: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    STAGES: gl.constexpr,
    GROUP_M: gl.constexpr,
    K_GROUPED: gl.constexpr,
) -> None:
    pipeline, staging = make_pipeline(a, b, STAGES), make_staging(out)
    problem = Problem(table, groups, rows, columns)
    work, low = (pipeline, problem, k), None if low_left is None else (low_left, low_right)
    top, bottom, tile_info = (
        staging.index(0),
        staging.index(1),
        None if counter is None else make_tile_info(STAGES),
    )
    gl.warp_specialize(
        [
            (
                consumer,
                (
                    out,
                    top,
                    row_scales,
                    group_scales,
                    bias,
                    work,
                    GROUP_M,
                    K_GROUPED,
                    gl.constexpr(0),
                    bias_scale,
                    matrix_rows,
                    low,
                    tile_info,
                ),
            ),
            (
                consumer,
                (
                    out,
                    bottom,
                    row_scales,
                    group_scales,
                    bias,
                    work,
                    GROUP_M,
                    K_GROUPED,
                    gl.constexpr(1),
                    bias_scale,
                    matrix_rows,
                    low,
                    tile_info,
                ),
            ),
            (
                producer,
                (a, b, work, None, None, GROUP_M, K_GROUPED, gl.constexpr(1), low, counter, tile_info),
            ),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
