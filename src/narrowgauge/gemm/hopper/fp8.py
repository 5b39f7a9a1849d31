"""The block-scaled FP8 GEMM: one warp loads, and two warpgroups each sum 64x256 of a 128x256 tile.

Each step multiplies one panel into a fresh 64x128 partial sum, first for the tile's left side and then
for its right, and adds it, scaled, to float32 sums. While one warpgroup adds, the other has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from narrowgauge.gemm.hopper.epilogue import initial_sums, make_staging, write
from narrowgauge.gemm.hopper.ring import (
    LOADER_REGISTERS,
    MULTIPLIER_REGISTERS,
    TILE_WIDTH,
    advance,
    make_barriers,
)
from narrowgauge.gemm.schedule import Place, Problem, count_tiles, locate, summed_range

_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    a_tiles: gl.shared_memory_descriptor
    b_tiles: gl.shared_memory_descriptor
    a_scales: gl.shared_memory_descriptor
    b_scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _load(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    scales: gl.tuple,
    ring: Ring,
    problem: Problem,
    panels: gl.tensor,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
) -> None:
    a_tiles, b_tiles, a_scales, b_scales, full, empty = ring
    a_scale, a_scale_panel, a_scale_row, b_scale, b_scale_group, b_scale_panel, b_scale_row = scales
    columns = problem.columns
    stage, lap = 0, 1
    for tile in range(gl.program_id(0), count_tiles(problem, TILE_WIDTH, BY_DEPTH), gl.num_programs(0)):
        group, row, row_end, column = locate(tile, problem, TILE_WIDTH, BAND, BY_DEPTH)
        start, steps = summed_range(problem, group, panels, BY_DEPTH, True)
        matrix = 0 if BY_DEPTH else group
        # Scales come by cp.async, since TMA cannot start at a group's unaligned first row.
        lane = gl.arange(0, 128, _LANES)
        side = gl.arange(0, 2, _LANES)
        a_from = a_scale + start * a_scale_panel + (row + lane) * a_scale_row
        b_from = (
            b_scale + matrix * b_scale_group + start * b_scale_panel + (column // 128 + side) * b_scale_row
        )
        # The multipliers always take a first and a last step. Missing ones read out of bounds, as zeros.
        for step in range(gl.maximum(steps, 2)):
            real = step < steps
            panel = gl.where(real, start + step, panels)
            mbarrier.wait(empty.index(stage), lap)
            ready = full.index(stage)
            mbarrier.expect(ready, a.block_type.nbytes + b.block_type.nbytes)
            tma.async_copy_global_to_shared(a, [0, panel, row, 0], ready, a_tiles.index(stage))
            tma.async_copy_global_to_shared(b, [matrix, panel, column, 0], ready, b_tiles.index(stage))
            async_copy.async_copy_global_to_shared(
                a_scales.index(stage), a_from, real & (lane < row_end - row)
            )
            async_copy.async_copy_global_to_shared(
                b_scales.index(stage), b_from, real & (side * 128 < columns - column)
            )
            async_copy.mbarrier_arrive(ready, increment_count=False)
            a_from += a_scale_panel
            b_from += b_scale_panel
            stage, lap = advance(stage, lap, full.shape[0])


@gluon.jit
def _open(ring, stage, lap, HALF: gl.constexpr, RS: gl.constexpr):
    a_tiles, _, _, _, full, _ = ring
    mbarrier.wait(full.index(stage), lap)
    rows = a_tiles.index(stage).reshape([128, 128]).slice(HALF * 64, 64)
    if RS:
        return rows.load(gl.DotOperandLayout(0, _MMA, 4))
    else:
        return rows


@gluon.jit
def _start(rows, ring, stage, partial, SIDE: gl.constexpr):
    _, b_tiles, _, _, _, _ = ring
    columns = b_tiles.index(stage).reshape([256, 128]).slice(SIDE * 128, 128)
    return warpgroup_mma(rows, columns.permute((1, 0)), partial, use_acc=False, is_async=True)


@gluon.jit
def _scale(ring, stage, HALF: gl.constexpr, SIDE: gl.constexpr):
    _, _, a_scales, b_scales, _, _ = ring
    by_row: gl.constexpr = gl.SliceLayout(1, _MMA)
    return (
        a_scales.index(stage).slice(HALF * 64, 64).load(by_row)
        * b_scales.index(stage).slice(SIDE, 1).load(by_row)
    )[:, None]


@gluon.jit
def _finish(running, rows, RS: gl.constexpr):
    partial = warpgroup_mma_wait(0, (running,))
    return partial, rows


@gluon.jit
def _multiply(
    out,
    staging,
    bias,
    ring,
    problem,
    panels,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
    HALF: gl.constexpr,
    RS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    full, empty = ring.full, ring.empty
    STAGES: gl.constexpr = full.shape[0]
    stage, lap = 0, 0
    partial = gl.zeros([64, 128], gl.float32, _MMA)
    right = gl.zeros([64, 128], gl.float32, _MMA)
    group, row, row_end, column = 0, 0, 0, 0
    for tile in range(gl.program_id(0), count_tiles(problem, TILE_WIDTH, BY_DEPTH), gl.num_programs(0)):
        rows = _open(ring, stage, lap, HALF, RS)
        running = _start(rows, ring, stage, partial, 0)
        if OVERLAP:
            write(right, out, staging, problem, Place(group, row, row_end, column), HALF, 1, BY_DEPTH)
        scale = _scale(ring, stage, HALF, 0)
        group, row, row_end, column = locate(tile, problem, TILE_WIDTH, BAND, BY_DEPTH)
        _, steps = summed_range(problem, group, panels, BY_DEPTH, True)
        left = initial_sums(bias, problem, group, column, 128, _MMA)
        partial, rows = _finish(running, rows, RS)
        left += partial * scale
        running = _start(rows, ring, stage, partial, 1)
        scale = _scale(ring, stage, HALF, 1)
        right = initial_sums(bias, problem, group, column + 128, 128, _MMA)
        partial, rows = _finish(running, rows, RS)
        mbarrier.arrive(empty.index(stage))
        right += partial * scale
        stage, lap = advance(stage, lap, STAGES)

        for _step in range(steps - 2):
            rows = _open(ring, stage, lap, HALF, RS)
            running = _start(rows, ring, stage, partial, 0)
            scale, right_scale = _scale(ring, stage, HALF, 0), _scale(ring, stage, HALF, 1)
            partial, rows = _finish(running, rows, RS)
            left += partial * scale
            running = _start(rows, ring, stage, partial, 1)
            partial, rows = _finish(running, rows, RS)
            mbarrier.arrive(empty.index(stage))
            right += partial * right_scale
            stage, lap = advance(stage, lap, STAGES)

        rows = _open(ring, stage, lap, HALF, RS)
        running = _start(rows, ring, stage, partial, 0)
        scale, right_scale = _scale(ring, stage, HALF, 0), _scale(ring, stage, HALF, 1)
        partial, rows = _finish(running, rows, RS)
        left += partial * scale
        running = _start(rows, ring, stage, partial, 1)
        write(left, out, staging, problem, Place(group, row, row_end, column), HALF, 0, BY_DEPTH)
        partial, rows = _finish(running, rows, RS)
        mbarrier.arrive(empty.index(stage))
        right += partial * right_scale
        stage, lap = advance(stage, lap, STAGES)
        if not OVERLAP:
            write(right, out, staging, problem, Place(group, row, row_end, column), HALF, 1, BY_DEPTH)
    if OVERLAP:
        write(right, out, staging, problem, Place(group, row, row_end, column), HALF, 1, BY_DEPTH)
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        *("a_scale_panel", "a_scale_row", "b_scale_group", "b_scale_panel", "b_scale_row"),
        *("groups", "rows", "columns", "panels"),
    ]
)
def hopper_fp8_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    a_scale_panel: gl.int64,
    a_scale_row: gl.int64,
    b_scale: gl.tensor,
    b_scale_group: gl.int64,
    b_scale_panel: gl.int64,
    b_scale_row: gl.int64,
    panels: gl.tensor,
    bias: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
    RS: gl.constexpr = False,
    OVERLAP: gl.constexpr = True,
) -> None:
    """`a @ b.T`, with a scale for each row of `a` and each 128 rows of `b` in every panel."""
    # The loader arrives once for its TMA copies, and once from each lane for the scales.
    full, empty = make_barriers(STAGES, 1 + 32)
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [STAGES, 1, 1, 128, 128], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, 1, 1, 256, 128], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], _FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2], _FLAT),
        full,
        empty,
    )
    staging = make_staging(out)
    scales = (a_scale, a_scale_panel, a_scale_row, b_scale, b_scale_group, b_scale_panel, b_scale_row)
    problem = Problem(table, groups, rows, columns)
    gl.warp_specialize(
        [
            (
                _multiply,
                (
                    out,
                    staging.index(0),
                    bias,
                    ring,
                    problem,
                    panels,
                    BAND,
                    BY_DEPTH,
                    gl.constexpr(0),
                    RS,
                    OVERLAP,
                ),
            ),
            (
                _multiply,
                (
                    out,
                    staging.index(1),
                    bias,
                    ring,
                    problem,
                    panels,
                    BAND,
                    BY_DEPTH,
                    gl.constexpr(1),
                    RS,
                    OVERLAP,
                ),
            ),
            (_load, (a, b, scales, ring, problem, panels, BAND, BY_DEPTH)),
        ],
        [4, 1],
        [240 if RS else 232, 24 if RS else 40],
    )
