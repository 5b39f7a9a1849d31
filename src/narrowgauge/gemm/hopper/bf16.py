"""The bfloat16 GEMM: the FP8 kernel's tiles and roles, summing straight into the accumulators.

Tensor cores take bfloat16 in either orientation, so nothing is transposed or padded beforehand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait
from triton.tools.ragged_tma import to_ragged_indices

from narrowgauge.gemm.hopper.epilogue import initial_sums, load_factors, make_staging, write
from narrowgauge.gemm.hopper.ring import (
    LOADER_REGISTERS,
    MULTIPLIER_REGISTERS,
    TILE_WIDTH,
    add_step,
    advance,
    make_barriers,
    previous,
)
from narrowgauge.gemm.schedule import Problem, Share, locate, own_tiles, summed_range
from narrowgauge.runtime.compat import gluon as copies

STEP = gl.constexpr(64)
MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit
def make_ring(a: tma.tensor_descriptor, b: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.tuple:
    """The shape of `b`'s box says which way round it is stored."""
    full, empty = make_barriers(STAGES, 1)
    a_tiles = gl.allocate_shared_memory(
        a.dtype, [2 * STAGES, 1, a.block_shape[1], a.block_shape[2], 64], a.layout
    )
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, 1, 1, b.block_shape[2], b.block_shape[3]], b.layout)
    return a_tiles, b_tiles, full, empty


@gluon.jit
def load_tiles(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: gl.tuple,
    gate: gl.tuple,
    GATE: gl.constexpr,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
    STRIPS: gl.constexpr,
) -> None:
    """`GATE(gate, place)`, if given, waits for a tile's rows.

    With several strips, a is a stack of that many matrices, and a tile takes some rows of each.
    """
    ring, problem, share, depth = work
    a_tiles, b_tiles, full, empty = ring
    stage, lap = 0, 1
    first, end = own_tiles(problem, share, TILE_WIDTH, BY_DEPTH)
    for tile in range(first, end, gl.num_programs(0)):
        place = locate(tile, problem, TILE_WIDTH, BAND, BY_DEPTH)
        if GATE is not None:
            GATE(gate, place)
        group, row, _, column = place
        start, length = summed_range(problem, group, depth, BY_DEPTH, False)
        for done in range(0, length, STEP):
            mbarrier.wait(empty.index(stage), lap)
            ready = full.index(stage)
            mbarrier.expect(ready, 2 * a.block_type.nbytes + b.block_type.nbytes)
            if BY_DEPTH:
                # Ragged descriptors read the rows past the group's end as zeros.
                i, j, k = to_ragged_indices(start, length, done)
                top, bottom, across = (i, j, k, row), (i, j, k, row + 64), (i, j, k, column)
            else:
                top = (0, 0, row // STRIPS, done)
                bottom = (0, 0, row + 64, done) if STRIPS == 1 else (0, STRIPS // 2, row // STRIPS, done)
                across = (0, group, done, column) if b.block_shape[2] == STEP else (0, group, column, done)
            copies.tma_load(a, top, ready, a_tiles.index(2 * stage))
            copies.tma_load(a, bottom, ready, a_tiles.index(2 * stage + 1))
            copies.tma_load(b, across, ready, b_tiles.index(stage))
            stage, lap = advance(stage, lap, full.shape[0])


@gluon.jit
def add_products(
    sums: gl.tensor,
    ring: gl.tuple,
    stage: gl.tensor,
    lap: gl.tensor,
    length: gl.tensor,
    BY_DEPTH: gl.constexpr,
    HALF: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One warpgroup's main loop over a tile."""
    a_tiles, b_tiles, full, empty = ring
    for done in range(0, length, STEP):
        mbarrier.wait(full.index(stage), lap)
        rows = a_tiles.index(2 * stage + HALF).reshape([64, 64])
        if b_tiles.shape[3] == STEP:
            columns = b_tiles.index(stage).reshape([STEP, TILE_WIDTH])
        else:
            columns = b_tiles.index(stage).reshape([TILE_WIDTH, STEP]).permute((1, 0))
        left = rows.permute((1, 0)) if BY_DEPTH else rows
        sums, stage, lap = add_step(sums, left, columns, empty, stage, lap, done)
    sums = warpgroup_mma_wait(0, (sums,))
    mbarrier.arrive(empty.index(previous(stage, full.shape[0])), pred=length > 0)
    return sums, stage, lap


@gluon.jit
def multiply_tiles(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    row_factors: gl.tensor,
    group_factors: gl.tensor,
    bias: gl.tensor,
    work: gl.tuple,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    SCALED: gl.constexpr = row_factors is not None or group_factors is not None
    ring, problem, share, depth = work
    stage, lap = 0, 0
    first, end = own_tiles(problem, share, TILE_WIDTH, BY_DEPTH)
    for tile in range(first, end, gl.num_programs(0)):
        place = locate(tile, problem, TILE_WIDTH, BAND, BY_DEPTH)
        length = summed_range(problem, place.group, depth, BY_DEPTH, False)[1]
        if SCALED:
            # Loaded now, so that the main loop hides the wait.
            by_row, by_group = load_factors(row_factors, group_factors, problem, place, HALF, MMA)
        sums = initial_sums(None if SCALED else bias, problem, place.group, place.column, TILE_WIDTH, MMA)
        sums, stage, lap = add_products(sums, ring, stage, lap, length, BY_DEPTH, HALF)
        if SCALED:
            sums = sums * by_row[:, None] * by_group
            if bias is not None:
                sums += initial_sums(bias, problem, place.group, place.column, TILE_WIDTH, MMA)
        left, right = gl.split(sums.reshape([64, 2, 128]).permute((0, 2, 1)))
        write(left, out, staging, problem, place, HALF, 0, BY_DEPTH)
        write(right, out, staging, problem, place, HALF, 1, BY_DEPTH)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["depth", "groups", "rows", "columns", "first_tile", "end_tile"])
def hopper_bf16_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    depth: gl.tensor,
    row_factors: gl.tensor,
    group_factors: gl.tensor,
    bias: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    first_tile: gl.tensor,
    end_tile: gl.tensor,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
) -> None:
    ring, staging = make_ring(a, b, STAGES), make_staging(out)
    problem, share = Problem(table, groups, rows, columns), Share(first_tile, end_tile)
    work, top, bottom = (ring, problem, share, depth), staging.index(0), staging.index(1)
    gl.warp_specialize(
        [
            (
                multiply_tiles,
                (out, top, row_factors, group_factors, bias, work, BAND, BY_DEPTH, gl.constexpr(0)),
            ),
            (
                multiply_tiles,
                (out, bottom, row_factors, group_factors, bias, work, BAND, BY_DEPTH, gl.constexpr(1)),
            ),
            (load_tiles, (a, b, work, None, None, BAND, BY_DEPTH, gl.constexpr(1))),
        ],
        [4, 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )
