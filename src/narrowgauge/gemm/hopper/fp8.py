"""The block-scaled FP8 GEMM: one warp loads, and two warpgroups each sum 64x256 of a 128x256 tile.

Each step multiplies one panel into a fresh 64x128 partial sum, first for the tile's left side and then
for its right, and adds it, scaled, to float32 sums. While one warpgroup adds, the other has the tensor cores.
Any further delay between two products leaves them idle, so barriers, scales and the writing of finished
sums are all handled while a product of the warpgroup's own is running.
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
from narrowgauge.gemm.hopper import lockstep
from narrowgauge.gemm.hopper.epilogue import initial_sums, make_staging, write
from narrowgauge.gemm.hopper.ring import (
    FLAT,
    LANES,
    LOADER_REGISTERS,
    MULTIPLIER_REGISTERS,
    TILE_WIDTH,
    advance,
    make_barriers,
    make_labels,
    pack_label,
    previous,
    read_label,
)
from narrowgauge.gemm.schedule import Place, Problem, Share, locate, own_tiles, summed_range
from narrowgauge.runtime.compat import gluon as copies

_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _MMA.value))
_LOCKSTEP_STEPS = gl.constexpr(tiles.LOCKSTEP_STEPS)


class Ring(NamedTuple):
    a_tiles: gl.shared_memory_descriptor
    b_tiles: gl.shared_memory_descriptor
    a_scales: gl.shared_memory_descriptor
    b_scales: gl.shared_memory_descriptor
    labels: gl.shared_memory_descriptor  # the tile's place and steps
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_ring(a: tma.tensor_descriptor, b: tma.tensor_descriptor, STAGES: gl.constexpr) -> Ring:
    # The loader arrives once for its TMA copies, and once from each lane for the scales.
    full, empty = make_barriers(STAGES, 1 + 32)
    return Ring(
        gl.allocate_shared_memory(a.dtype, [STAGES, 1, 1, 128, 128], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, 1, 1, 256, 128], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2], FLAT),
        make_labels(STAGES),
        full,
        empty,
    )


@gluon.jit
def _read_place(label: gl.shared_memory_descriptor) -> Place:
    return Place(*[read_label(label, field, _MMA) for field in (0, 1, 2, 3)])


@gluon.jit
def load_tiles(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    work: gl.tuple,
    gate: gl.tuple,
    GATE: gl.constexpr,
    BAND: gl.constexpr,
    BY_DEPTH: gl.constexpr,
) -> None:
    """`GATE(gate, place)`, if given, waits for a tile's rows."""
    ring, problem, share = work
    panels, matrices, a_rows = a.shape[0], b.shape[1], a.shape[2]
    b_squares = gl.cdiv(problem.columns, 128)
    lane, side = gl.arange(0, 128, LANES), gl.arange(0, 2, LANES)
    stage, lap, patience = 0, 1, gl.to_tensor(lockstep.PATIENCE)
    first, end = own_tiles(problem, share, TILE_WIDTH, BY_DEPTH)
    for tile in range(first, end, gl.num_programs(0)):
        place = locate(tile, problem, TILE_WIDTH, BAND, BY_DEPTH)
        if GATE is not None:
            GATE(gate, place)
        elif not BY_DEPTH and panels >= _LOCKSTEP_STEPS:
            patience = lockstep.meet_before(tile, end, patience)
        group, row, row_end, column = place
        start, steps = summed_range(problem, group, panels, BY_DEPTH, True)
        label = pack_label((group, row, row_end, column, steps))
        matrix = 0 if BY_DEPTH else group
        a_from = a_scale + start.to(gl.int64) * a_rows + row
        b_from = b_scale + (start * matrices + matrix) * b_squares + column // 128
        # The multipliers always take a first and a last step. Missing ones read out of bounds, as zeros.
        for step in range(gl.maximum(steps, 2)):
            real = step < steps
            panel = gl.where(real, start + step, panels)
            height, width = gl.where(real, row_end - row, 0), gl.where(real, problem.columns - column, 0)
            mbarrier.wait(ring.empty.index(stage), lap)
            ring.labels.index(stage).store(label)
            ready = ring.full.index(stage)
            mbarrier.expect(ready, a.block_type.nbytes + b.block_type.nbytes)
            copies.tma_load(a, [panel, 0, row, 0], ready, ring.a_tiles.index(stage))
            copies.tma_load(b, [panel, matrix, column, 0], ready, ring.b_tiles.index(stage))
            # Scales come by cp.async, since TMA cannot start at a group's unaligned first row.
            copies.async_load(ring.a_scales.index(stage), a_from + lane, lane < height)
            copies.async_load(ring.b_scales.index(stage), b_from + side, side * 128 < width)
            async_copy.mbarrier_arrive(ready, increment_count=False)
            a_from += a_rows
            b_from += matrices * b_squares
            stage, lap = advance(stage, lap, ring.full.shape[0])


@gluon.jit
def _start_product(
    ring: Ring, stage: gl.tensor, partial: gl.tensor, HALF: gl.constexpr, SIDE: gl.constexpr
) -> warpgroup_mma_accumulator:
    rows = ring.a_tiles.index(stage).reshape([128, 128]).slice(HALF * 64, 64)
    columns = ring.b_tiles.index(stage).reshape([256, 128]).slice(SIDE * 128, 128)
    return warpgroup_mma(rows, columns.permute((1, 0)), partial, use_acc=False, is_async=True)


@gluon.jit
def _add_product(
    sums: gl.tensor, running: warpgroup_mma_accumulator, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The new sums, and the partial sum, whose registers the next product takes."""
    partial = warpgroup_mma_wait(0, (running,))
    return sums + partial * scale, partial


@gluon.jit
def _await_next(ring: Ring, stage: gl.tensor, lap: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    stage, lap = advance(stage, lap, ring.full.shape[0])
    mbarrier.wait(ring.full.index(stage), lap)
    return stage, lap


@gluon.jit
def _read_scales(ring: Ring, stage: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    by_row, sides = ring.a_scales.index(stage).slice(HALF * 64, 64).load(_BY_ROW), ring.b_scales.index(stage)
    left = (by_row * sides.slice(0, 1).load(_BY_ROW))[:, None]
    return left, (by_row * sides.slice(1, 1).load(_BY_ROW))[:, None]


@gluon.jit
def multiply_tiles(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    bias: gl.tensor,
    work: gl.tuple,
    BY_DEPTH: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    ring, problem, share = work
    STAGES: gl.constexpr = ring.full.shape[0]
    stage, lap, zero = 0, 0, 0
    partial = gl.zeros([64, 128], gl.float32, _MMA)
    right = gl.zeros([64, 128], gl.float32, _MMA)
    place = Place(zero, zero, zero, zero)  # no rows, so the first write stores nothing
    first, end = own_tiles(problem, share, TILE_WIDTH, BY_DEPTH)
    for _tile in range(first, end, gl.num_programs(0)):
        # The first step also writes the right side of the tile before.
        mbarrier.wait(ring.full.index(stage), lap)
        running = _start_product(ring, stage, partial, HALF, 0)
        write(right, out, staging, problem, place, HALF, 1, BY_DEPTH)
        left_scale, right_scale = _read_scales(ring, stage, HALF)
        place, steps = _read_place(ring.labels.index(stage)), read_label(ring.labels.index(stage), 4, _MMA)
        left = initial_sums(bias, problem, place.group, place.column, 128, _MMA)
        left, partial = _add_product(left, running, left_scale)
        running = _start_product(ring, stage, partial, HALF, 1)
        right = initial_sums(bias, problem, place.group, place.column + 128, 128, _MMA)
        stage, lap = _await_next(ring, stage, lap)
        right, partial = _add_product(right, running, right_scale)

        for _step in range(steps - 2):
            running = _start_product(ring, stage, partial, HALF, 0)
            mbarrier.arrive(ring.empty.index(previous(stage, STAGES)))
            left_scale, right_scale = _read_scales(ring, stage, HALF)
            left, partial = _add_product(left, running, left_scale)
            running = _start_product(ring, stage, partial, HALF, 1)
            stage, lap = _await_next(ring, stage, lap)
            right, partial = _add_product(right, running, right_scale)

        # The last step writes the left side. It reads the place again, to spare the loop four registers.
        running = _start_product(ring, stage, partial, HALF, 0)
        mbarrier.arrive(ring.empty.index(previous(stage, STAGES)))
        left_scale, right_scale = _read_scales(ring, stage, HALF)
        place = _read_place(ring.labels.index(stage))
        left, partial = _add_product(left, running, left_scale)
        running = _start_product(ring, stage, partial, HALF, 1)
        write(left, out, staging, problem, place, HALF, 0, BY_DEPTH)
        right, partial = _add_product(right, running, right_scale)
        mbarrier.arrive(ring.empty.index(stage))
        stage, lap = advance(stage, lap, STAGES)
    write(right, out, staging, problem, place, HALF, 1, BY_DEPTH)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["groups", "rows", "columns", "first_tile", "end_tile"])
def hopper_fp8_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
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
    """`a @ b.T`, with a scale for each row of `a` and each 128 rows of `b` in every panel.

    Scales are dense, and run panel by panel.
    """
    ring, staging = make_ring(a, b, STAGES), make_staging(out)
    work = (ring, Problem(table, groups, rows, columns), Share(first_tile, end_tile))
    gl.warp_specialize(
        [
            (multiply_tiles, (out, staging.index(0), bias, work, BY_DEPTH, gl.constexpr(0))),
            (multiply_tiles, (out, staging.index(1), bias, work, BY_DEPTH, gl.constexpr(1))),
            (load_tiles, (a, b, a_scale, b_scale, work, None, None, BAND, BY_DEPTH)),
        ],
        [4, 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )
