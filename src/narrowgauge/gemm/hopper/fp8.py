"""The block-scaled FP8 GEMM: a producer warp, and two consumer warpgroups with 64x256 of a 128x256 tile each.

For each K-block, a consumer issues one WGMMA into a fresh 64x128 partial accumulator for the tile's left
half, then one for its right half, and promotes each: it scales the partial and adds it to a float32
accumulator. While one consumer promotes, the other has the tensor cores. Any further delay between two WGMMAs
leaves them idle, so barriers, scale loads and the epilogue all run while one of the consumer's own WGMMAs is
in flight.

A low-rank term's K-blocks come first, and are promoted like the others.

If b's box spans two matrices, a tile's halves are the same 128 columns of each: a gate and its up. If it has
only 128 rows, a tile is only its left half, and its elements get the same bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from narrowgauge.gemm import tiles
from narrowgauge.gemm.hopper import low_rank, tickets
from narrowgauge.gemm.hopper.epilogue import init_acc, make_staging, store_acc, to_bf16
from narrowgauge.gemm.hopper.pipeline import (
    BLOCK_N,
    CONSUMER_REGISTERS,
    FLAT,
    LANES,
    PRODUCER_REGISTERS,
    advance,
    make_barriers,
    make_tile_info,
    pack_tile_info,
    pin,
    previous,
    read_tile_info,
)
from narrowgauge.gemm.schedule import Problem, TileCoord, count_tiles, k_range, tile_coord
from narrowgauge.runtime.compat import gluon as compat

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_BF16_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_PER_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
_LOCKSTEP_K_BLOCKS = gl.constexpr(tiles.LOCKSTEP_K_BLOCKS)


class Pipeline(NamedTuple):
    a_tiles: gl.shared_memory_descriptor
    b_tiles: gl.shared_memory_descriptor
    a_scales: gl.shared_memory_descriptor
    b_scales: gl.shared_memory_descriptor
    tile_info: (
        gl.shared_memory_descriptor
    )  # the tile's coordinates and K-blocks, and the tiles from the next on
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_pipeline(a: tma.tensor_descriptor, b: tma.tensor_descriptor, STAGES: gl.constexpr) -> Pipeline:
    # The producer arrives once for its TMA loads, and once from each lane for the scales.
    full, empty = make_barriers(STAGES, 1 + 32)
    return Pipeline(
        gl.allocate_shared_memory(a.dtype, [STAGES, 1, 1, 128, 128], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, 1, b.block_shape[1], b.block_shape[2], 128], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2], FLAT),
        make_tile_info(STAGES),
        full,
        empty,
    )


@gluon.jit
def _read_coord(info: gl.shared_memory_descriptor) -> TileCoord:
    return TileCoord(*[read_tile_info(info, field, MMA) for field in (0, 1, 2, 3)])


@gluon.jit
def producer(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    work: gl.tuple,
    wait_args: gl.tuple,
    WAIT: gl.constexpr,
    GROUP_M: gl.constexpr,
    K_GROUPED: gl.constexpr,
    low: gl.tuple = None,
    counter: gl.tensor = None,
) -> None:
    """`WAIT(wait_args, coord)`, if given, blocks until a tile's rows of `a` may be loaded.

    Without a `counter` of tickets, the programs take the tiles in turn.
    """
    MATRICES: gl.constexpr = b.block_shape[1]
    pipeline, problem = work
    total_k_blocks, matrices, a_rows = b.shape[0], b.shape[1], a.shape[2]
    b_scale_blocks = gl.cdiv(problem.columns, 128)
    lane, n_half = gl.arange(0, 128, LANES), gl.arange(0, 2, LANES)
    half_scale, half_column = (
        (n_half, n_half * 128) if MATRICES == 1 else (n_half * b_scale_blocks, n_half * 0)
    )
    stage, phase, timeouts_left = 0, 1, gl.to_tensor(tickets.MAX_TIMEOUTS)
    tile, end = gl.program_id(0), count_tiles(problem, b.block_shape[2], K_GROUPED)
    while tile < end:
        if counter is not None:
            requested = tickets.request(counter)
        coord = tile_coord(tile, problem, b.block_shape[2], GROUP_M, K_GROUPED)
        if WAIT is not None:
            WAIT(wait_args, coord)
        group, row, row_end, column = coord
        start, k_blocks = k_range(problem, group, total_k_blocks, K_GROUPED, True)
        if counter is None:
            tile += gl.num_programs(0)
        else:
            ticket = tickets.take(counter, requested, end)
            tile = gl.num_programs(0) + ticket
            if not K_GROUPED and total_k_blocks >= _LOCKSTEP_K_BLOCKS:
                timeouts_left = tickets.sync_wave(counter, ticket, end, timeouts_left)
        steps = k_blocks if low is None else k_blocks + 1
        info = pack_tile_info((group, row, row_end, column, steps, end - tile))
        if low is not None:
            for block in range(low_rank.count_blocks(low)):
                mbarrier.wait(pipeline.empty.index(stage), phase)
                pipeline.tile_info.index(stage).store(info)
                low_rank.load_block(
                    low, pipeline.a_tiles, pipeline.b_tiles, pipeline.full, stage, coord, block
                )
                async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)
                stage, phase = advance(stage, phase, pipeline.full.shape[0])
        matrix = 0 if K_GROUPED else group * MATRICES
        a_scale_ptr = a_scale + start.to(gl.int64) * a_rows + row
        b_scale_ptr = b_scale + (start * matrices + matrix) * b_scale_blocks + column // 128
        # The consumers peel the first and last K-block. Missing ones load out of bounds, as zeros.
        for step in range(gl.maximum(k_blocks, 2 if low is None else 1)):
            in_range = step < k_blocks
            k_block = gl.where(in_range, start + step, total_k_blocks)
            valid_m, valid_n = (
                gl.where(in_range, row_end - row, 0),
                gl.where(in_range, problem.columns - column, 0),
            )
            mbarrier.wait(pipeline.empty.index(stage), phase)
            pipeline.tile_info.index(stage).store(info)
            ready = pipeline.full.index(stage)
            mbarrier.expect(ready, a.block_type.nbytes + b.block_type.nbytes)
            compat.tma_load(a, [k_block, 0, row, 0], ready, pipeline.a_tiles.index(stage))
            compat.tma_load(b, [k_block, matrix, column, 0], ready, pipeline.b_tiles.index(stage))
            # Scales come by cp.async, since TMA cannot start at a group's unaligned first row.
            compat.async_load(pipeline.a_scales.index(stage), a_scale_ptr + lane, lane < valid_m)
            compat.async_load(pipeline.b_scales.index(stage), b_scale_ptr + half_scale, half_column < valid_n)
            async_copy.mbarrier_arrive(ready, increment_count=False)
            a_scale_ptr += a_rows
            b_scale_ptr += matrices * b_scale_blocks
            stage, phase = advance(stage, phase, pipeline.full.shape[0])


@gluon.jit
def _issue_mma(
    pipeline: Pipeline,
    stage: gl.tensor,
    partial: gl.tensor,
    WARPGROUP: gl.constexpr,
    N_HALF: gl.constexpr,
    low: gl.tuple = None,
) -> warpgroup_mma_accumulator:
    if low is None:
        a_tile = pipeline.a_tiles.index(stage).reshape([128, 128]).slice(WARPGROUP * 64, 64)
        WIDTH: gl.constexpr = pipeline.b_tiles.shape[2] * pipeline.b_tiles.shape[3]
        b_tile = pipeline.b_tiles.index(stage).reshape([WIDTH, 128]).slice(N_HALF * 128, 128)
    else:
        STAGES: gl.constexpr = pipeline.full.shape[0]
        a_tile, both = low_rank.read_block(low, pipeline.a_tiles, pipeline.b_tiles, stage, STAGES, WARPGROUP)
        b_tile, partial = both.slice(N_HALF * 128, 128), gl.convert_layout(partial, _BF16_MMA, True)
    return warpgroup_mma(a_tile, b_tile.permute((1, 0)), partial, use_acc=False, is_async=True)


@gluon.jit
def _promote(
    acc: gl.tensor, in_flight: warpgroup_mma_accumulator, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Returns `acc + partial * scale`, and the partial, whose registers the next WGMMA reuses."""
    partial = gl.convert_layout(warpgroup_mma_wait(0, (in_flight,)), MMA, True)
    # Else LLVM may put these sums after the next WGMMA, which then needs other registers.
    return pin(acc + partial * scale), partial


@gluon.jit
def _wait_next_stage(pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    stage, phase = advance(stage, phase, pipeline.full.shape[0])
    mbarrier.wait(pipeline.full.index(stage), phase)
    return stage, phase


@gluon.jit
def _read_scales(
    pipeline: Pipeline, stage: gl.tensor, WARPGROUP: gl.constexpr, low: gl.tuple = None
) -> tuple[gl.tensor, gl.tensor]:
    if low is None:
        a_scales = pipeline.a_scales.index(stage).slice(WARPGROUP * 64, 64).load(_PER_ROW)
        left = (a_scales * pipeline.b_scales.index(stage).slice(0, 1).load(_PER_ROW))[:, None]
        right = (a_scales * pipeline.b_scales.index(stage).slice(1, 1).load(_PER_ROW))[:, None]
    else:
        left, right = 1.0, 1.0
    return left, right


@gluon.jit
def _k_block(state: gl.tuple, pipeline: Pipeline, WARPGROUP: gl.constexpr, low: gl.tuple = None) -> gl.tuple:
    """One that is neither a tile's first nor its last."""
    left, right, partial, stage, phase = state
    in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 0, low)
    mbarrier.arrive(pipeline.empty.index(previous(stage, pipeline.full.shape[0])))
    left_scale, right_scale = _read_scales(pipeline, stage, WARPGROUP, low)
    left, partial = _promote(left, in_flight, left_scale)
    in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 1, low)
    stage, phase = _wait_next_stage(pipeline, stage, phase)
    right, partial = _promote(right, in_flight, right_scale)
    return left, right, partial, stage, phase


@gluon.jit
def consumer(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    bias: gl.tensor,
    work: gl.tuple,
    K_GROUPED: gl.constexpr,
    WARPGROUP: gl.constexpr,
    bias_scale: gl.tensor = None,
    matrix_rows: gl.tensor = None,
    low: gl.tuple = None,
    FINISH: gl.constexpr = None,
    finish_args: gl.tuple = None,
) -> None:
    """For a gate and an up, `FINISH(finish_args, left, right, out, staging, problem, coord, WARPGROUP)`
    takes over once the left half is stored. Its problem has the columns of both."""
    pipeline, problem = work
    STAGES: gl.constexpr = pipeline.full.shape[0]
    stage, phase, zero = 0, 0, 0
    partial = gl.zeros([64, 128], gl.float32, MMA)
    right = gl.zeros([64, 128], gl.float32, MMA)
    coord = TileCoord(zero, zero, zero, zero)  # no rows, so the first store writes nothing
    first, end = gl.program_id(0), count_tiles(problem, BLOCK_N if FINISH is None else 128, K_GROUPED)
    right_column = 128 if FINISH is None else problem.columns
    if FINISH is not None:
        problem = Problem(problem.table, problem.groups, problem.rows, 2 * problem.columns)
    tiles_left = end - first
    while tiles_left > 0:
        # The first K-block also stores the previous tile's right half.
        mbarrier.wait(pipeline.full.index(stage), phase)
        in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 0, low)
        if FINISH is None:
            store_acc(right, out, staging, problem, coord, matrix_rows, WARPGROUP, 1, K_GROUPED)
        left_scale, right_scale = _read_scales(pipeline, stage, WARPGROUP, low)
        coord, k_blocks = (
            _read_coord(pipeline.tile_info.index(stage)),
            read_tile_info(pipeline.tile_info.index(stage), 4, MMA),
        )
        left = init_acc(bias, bias_scale, problem, coord, coord.column, WARPGROUP, 128, MMA)
        left, partial = _promote(left, in_flight, left_scale)
        in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 1, low)
        right = init_acc(bias, bias_scale, problem, coord, coord.column + right_column, WARPGROUP, 128, MMA)
        stage, phase = _wait_next_stage(pipeline, stage, phase)
        right, partial = _promote(right, in_flight, right_scale)

        if low is not None and low[0].block_shape[3] == 64:
            for _block in range(low_rank.count_blocks(low) - 1):
                state = (left, right, partial, stage, phase)
                left, right, partial, stage, phase = _k_block(state, pipeline, WARPGROUP, low)
        for _step in range(k_blocks - 2):
            state = (left, right, partial, stage, phase)
            left, right, partial, stage, phase = _k_block(state, pipeline, WARPGROUP)

        # The last K-block stores the left half. Rereading the coordinates saves the loop four registers.
        in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 0)
        mbarrier.arrive(pipeline.empty.index(previous(stage, STAGES)))
        left_scale, right_scale = _read_scales(pipeline, stage, WARPGROUP)
        coord = _read_coord(pipeline.tile_info.index(stage))
        left, partial = _promote(left, in_flight, left_scale)
        in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 1)
        stored = left if FINISH is None else to_bf16(left)
        store_acc(stored, out, staging, problem, coord, matrix_rows, WARPGROUP, 0, K_GROUPED)
        tiles_left = read_tile_info(pipeline.tile_info.index(stage), 5, MMA)
        right, partial = _promote(right, in_flight, right_scale)
        mbarrier.arrive(pipeline.empty.index(stage))
        stage, phase = advance(stage, phase, STAGES)
        if FINISH is not None:
            FINISH(finish_args, stored, right, out, staging, problem, coord, WARPGROUP)
    if FINISH is None:
        store_acc(right, out, staging, problem, coord, matrix_rows, WARPGROUP, 1, K_GROUPED)
    tma.store_wait(0)


@gluon.jit
def _narrow_k_block(
    state: gl.tuple, pipeline: Pipeline, WARPGROUP: gl.constexpr, low: gl.tuple = None
) -> gl.tuple:
    """One that is not a tile's first."""
    acc, partial, stage, phase = state
    stage, phase = _wait_next_stage(pipeline, stage, phase)
    in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 0, low)
    mbarrier.arrive(pipeline.empty.index(previous(stage, pipeline.full.shape[0])))
    acc, partial = _promote(acc, in_flight, _read_scales(pipeline, stage, WARPGROUP, low)[0])
    return acc, partial, stage, phase


@gluon.jit
def _narrow_consumer(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    bias: gl.tensor,
    work: gl.tuple,
    K_GROUPED: gl.constexpr,
    WARPGROUP: gl.constexpr,
    bias_scale: gl.tensor,
    matrix_rows: gl.tensor,
    low: gl.tuple,
) -> None:
    pipeline, problem = work
    stage, phase, zero = 0, 0, 0
    acc, partial = gl.zeros([64, 128], gl.float32, MMA), gl.zeros([64, 128], gl.float32, MMA)
    coord = TileCoord(zero, zero, zero, zero)
    tiles_left = count_tiles(problem, 128, K_GROUPED) - gl.program_id(0)
    while tiles_left > 0:
        mbarrier.wait(pipeline.full.index(stage), phase)
        in_flight = _issue_mma(pipeline, stage, partial, WARPGROUP, 0, low)
        store_acc(acc, out, staging, problem, coord, matrix_rows, WARPGROUP, 0, K_GROUPED)
        info = pipeline.tile_info.index(stage)
        coord, k_blocks, tiles_left = (
            _read_coord(info),
            read_tile_info(info, 4, MMA),
            read_tile_info(info, 5, MMA),
        )
        acc = init_acc(bias, bias_scale, problem, coord, coord.column, WARPGROUP, 128, MMA)
        acc, partial = _promote(acc, in_flight, _read_scales(pipeline, stage, WARPGROUP, low)[0])
        if low is not None and low[0].block_shape[3] == 64:
            for _block in range(low_rank.count_blocks(low) - 1):
                state = (acc, partial, stage, phase)
                acc, partial, stage, phase = _narrow_k_block(state, pipeline, WARPGROUP, low)
        for _step in range(gl.maximum(k_blocks - 1, 1)):
            acc, partial, stage, phase = _narrow_k_block((acc, partial, stage, phase), pipeline, WARPGROUP)
        mbarrier.arrive(pipeline.empty.index(stage))
        stage, phase = advance(stage, phase, pipeline.full.shape[0])
    store_acc(acc, out, staging, problem, coord, matrix_rows, WARPGROUP, 0, K_GROUPED)
    tma.store_wait(0)


@gluon.jit
def _consume(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    bias: gl.tensor,
    work: gl.tuple,
    K_GROUPED: gl.constexpr,
    WARPGROUP: gl.constexpr,
    bias_scale: gl.tensor,
    matrix_rows: gl.tensor,
    low: gl.tuple,
) -> None:
    if work[0].b_tiles.shape[3] == BLOCK_N:
        consumer(out, staging, bias, work, K_GROUPED, WARPGROUP, bias_scale, matrix_rows, low)
    else:
        _narrow_consumer(out, staging, bias, work, K_GROUPED, WARPGROUP, bias_scale, matrix_rows, low)


@gluon.jit(do_not_specialize=["bias_scale", "matrix_rows", "counter", "groups", "rows", "columns"])
def hopper_fp8_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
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
    """`a @ b.T`, with a scale for each row of `a` and each 128 rows of `b` in every K-block.

    Scales are contiguous, with the K-block as their outermost dimension.
    """
    pipeline, staging = make_pipeline(a, b, STAGES), make_staging(out)
    work = (pipeline, Problem(table, groups, rows, columns))
    low, top, bottom = None if low_left is None else (low_left, low_right), staging.index(0), staging.index(1)
    gl.warp_specialize(
        [
            (_consume, (out, top, bias, work, K_GROUPED, gl.constexpr(0), bias_scale, matrix_rows, low)),
            (_consume, (out, bottom, bias, work, K_GROUPED, gl.constexpr(1), bias_scale, matrix_rows, low)),
            (producer, (a, b, a_scale, b_scale, work, None, None, GROUP_M, K_GROUPED, low, counter)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
