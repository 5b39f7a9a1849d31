"""The symmetric product in Gluon: one warp loads, and two warpgroups each sum 64 rows of two 128x128 blocks.

Results leave in 64x64 squares, each with its mirror image. The squares of `c` arrive through the same ring as
the operands, in four more steps after each tile's last. The kernel also computes whole, general products.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from narrowgauge.core import copies
from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.launch import Launch, launch
from narrowgauge.gemm.hopper.descriptors import addressable, empty_addressable, is_addressable, tiled
from narrowgauge.gemm.hopper.ring import (
    LAUNCH_REGISTERS,
    LOADER_REGISTERS,
    MULTIPLIER_REGISTERS,
    advance,
    make_barriers,
    previous,
)
from narrowgauge.gemm.schedule import walk_bands
from narrowgauge.gemm.symmetric import Sum, portable, schedule
from narrowgauge.gemm.symmetric.schedule import locate_pair

_STAGES = gl.constexpr(4)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


class Ring(NamedTuple):
    a_tiles: gl.shared_memory_descriptor  # for each stage, one for each warpgroup
    b_tiles: gl.shared_memory_descriptor  # for each stage, one for each block
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Work(NamedTuple):
    tiles: gl.tensor
    tiles_per_matrix: gl.tensor
    blocks: gl.tensor  # down one matrix
    depth: gl.tensor
    addends: gl.tensor  # squares of c in a tile's width: 4, or 0 without c
    flip: gl.tensor  # the last matrix, to go backwards, or else 0


class Factors(NamedTuple):
    alpha: gl.tensor
    beta: gl.tensor
    diagonal: gl.tensor


@gluon.jit
def _locate(
    tile: gl.tensor, work: Work, SYMMETRIC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The matrix, the first row, and each block's first column."""
    matrix = tile // work.tiles_per_matrix
    tile -= matrix * work.tiles_per_matrix
    if SYMMETRIC:
        row, first, second = locate_pair(tile, work.blocks)
    else:
        row, pair = walk_bands(tile, work.blocks, work.tiles_per_matrix // work.blocks, 16)
        first, second = 2 * pair, 2 * pair + 1
    return gl.abs(work.flip - matrix), row * 128, first * 128, second * 128


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    ready: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    COLUMN_MAJOR: gl.constexpr,
) -> None:
    at = (0, matrix, step, row) if COLUMN_MAJOR else (0, matrix, row, step)
    copies.tma_load(source, at, ready, target)


@gluon.jit
def _load(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    ring: Ring,
    work: Work,
    COLUMN_MAJOR: gl.constexpr,
    SYMMETRIC: gl.constexpr,
) -> None:
    stage, lap = 0, 1
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        matrix, row, first, second = _locate(tile, work, SYMMETRIC)
        for done in range(0, work.depth, 64):
            mbarrier.wait(ring.empty.index(stage), lap)
            ready = ring.full.index(stage)
            mbarrier.expect(ready, 2 * (a.block_type.nbytes + b.block_type.nbytes))
            _fetch(a, matrix, row, done, ready, ring.a_tiles.index(2 * stage), COLUMN_MAJOR)
            _fetch(a, matrix, row + 64, done, ready, ring.a_tiles.index(2 * stage + 1), COLUMN_MAJOR)
            _fetch(b, matrix, first, done, ready, ring.b_tiles.index(2 * stage), COLUMN_MAJOR)
            _fetch(b, matrix, second, done, ready, ring.b_tiles.index(2 * stage + 1), COLUMN_MAJOR)
            stage, lap = advance(stage, lap, _STAGES)
        for square in range(work.addends):
            column = gl.where(square < 2, first, second) + square % 2 * 64
            mbarrier.wait(ring.empty.index(stage), lap)
            ready = ring.full.index(stage)
            mbarrier.expect(ready, 2 * c.block_type.nbytes)
            _fetch(c, matrix, row, column, ready, ring.a_tiles.index(2 * stage), False)
            _fetch(c, matrix, row + 64, column, ready, ring.a_tiles.index(2 * stage + 1), False)
            stage, lap = advance(stage, lap, _STAGES)


@gluon.jit
def _operands(
    ring: Ring, stage: gl.tensor, HALF: gl.constexpr, SIDE: gl.constexpr, COLUMN_MAJOR: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    rows, columns = (
        ring.a_tiles.index(2 * stage + HALF).reshape([64, 64]),
        ring.b_tiles.index(2 * stage + SIDE),
    )
    if COLUMN_MAJOR:
        operands = rows.permute((1, 0)), columns.reshape([64, 128])
    else:
        operands = rows, columns.reshape([128, 64]).permute((1, 0))
    return operands


@gluon.jit
def _write_square(
    sums: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """Calls alternate between two buffers, so the store before may go on."""
    tma.store_wait(1)
    staging.reshape([64, 64]).store(sums.to(out.dtype))
    fence_async_shared()
    copies.tma_store(out, [0, matrix, row, column], staging)


@gluon.jit
def _write_mirrored(
    sums: gl.tensor,
    diagonal: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.tuple,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """TMA drops what lies outside the matrix."""
    direct, mirror = staging[0].reshape([64, 64]), staging[1].reshape([64, 64])
    tma.store_wait(0)
    if row == column:
        down = gl.arange(0, 64, gl.SliceLayout(1, _SQUARE))[:, None]
        across = gl.arange(0, 64, gl.SliceLayout(0, _SQUARE))[None, :]
        lower = gl.where(down == across, sums + diagonal, sums).to(out.dtype)
        mirror.permute((1, 0)).store(lower)
        direct.store(gl.where(down >= across, lower, mirror.load(_SQUARE)))
        fence_async_shared()
        copies.tma_store(out, [0, matrix, row, column], staging[0])
    # The upper square of a block on the diagonal is the other warpgroup's mirror image.
    elif (column != row + 64) | (row % 128 != 0):
        values = sums.to(out.dtype)
        direct.store(values)
        mirror.permute((1, 0)).store(values)
        fence_async_shared()
        copies.tma_store(out, [0, matrix, row, column], staging[0])
        copies.tma_store(out, [0, matrix, column, row], staging[1])


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    staging: gl.tuple,
    ring: Ring,
    work: Work,
    factors: Factors,
    COLUMN_MAJOR: gl.constexpr,
    SYMMETRIC: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    stage, lap = 0, 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        left, right = gl.zeros([64, 128], gl.float32, _MMA), gl.zeros([64, 128], gl.float32, _MMA)
        for done in range(0, work.depth, 64):
            mbarrier.wait(ring.full.index(stage), lap)
            rows, columns = _operands(ring, stage, HALF, 0, COLUMN_MAJOR)
            running_left = warpgroup_mma(rows, columns, left, is_async=True)
            rows, columns = _operands(ring, stage, HALF, 1, COLUMN_MAJOR)
            running_right = warpgroup_mma(rows, columns, right, is_async=True)
            # This step's two products stay in flight, so it is the step before whose stage is now free.
            left, right = warpgroup_mma_wait(2, (running_left, running_right))
            mbarrier.arrive(ring.empty.index(previous(stage, _STAGES)), pred=done > 0)
            stage, lap = advance(stage, lap, _STAGES)
        left, right = warpgroup_mma_wait(0, (left, right))
        mbarrier.arrive(ring.empty.index(previous(stage, _STAGES)))

        matrix, row, first, second = _locate(tile, work, SYMMETRIC)
        for square in gl.static_range(4):
            halves = gl.split((left if square < 2 else right).reshape([64, 2, 64]).permute((0, 2, 1)))
            sums = gl.convert_layout(halves[square % 2], _SQUARE, assert_trivial=True) * factors.alpha
            if work.addends > 0:
                mbarrier.wait(ring.full.index(stage), lap)
                addend = ring.a_tiles.index(2 * stage + HALF).reshape([64, 64]).load(_SQUARE)
                sums += addend.to(gl.float32) * factors.beta
                # The loader's next copy must not overtake these reads.
                fence_async_shared()
                mbarrier.arrive(ring.empty.index(stage))
                stage, lap = advance(stage, lap, _STAGES)
            column = (first if square < 2 else second) + square % 2 * 64
            if SYMMETRIC:
                _write_mirrored(sums, factors.diagonal, out, staging, matrix, row + HALF * 64, column)
            else:
                _write_square(sums, out, staging[square % 2], matrix, row + HALF * 64, column)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_matrix", "blocks", "depth", "addends", "flip"])
def hopper_symmetric_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    alpha: gl.tensor,
    beta: gl.tensor,
    diagonal: gl.tensor,
    tiles: gl.tensor,
    tiles_per_matrix: gl.tensor,
    blocks: gl.tensor,
    depth: gl.tensor,
    addends: gl.tensor,
    flip: gl.tensor,
    COLUMN_MAJOR: gl.constexpr,
    SYMMETRIC: gl.constexpr,
) -> None:
    full, empty = make_barriers(_STAGES, 1)
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [2 * _STAGES, 1, 1, 64, 64], a.layout),
        gl.allocate_shared_memory(b.dtype, [2 * _STAGES, 1, 1, b.block_shape[2], b.block_shape[3]], b.layout),
        full,
        empty,
    )
    staging = gl.allocate_shared_memory(out.dtype, [4, 1, 1, 64, 64], out.layout)
    top, bottom = (staging.index(0), staging.index(1)), (staging.index(2), staging.index(3))
    work, factors = (
        Work(tiles, tiles_per_matrix, blocks, depth, addends, flip),
        Factors(alpha, beta, diagonal),
    )
    gl.warp_specialize(
        [
            (_multiply, (out, top, ring, work, factors, COLUMN_MAJOR, SYMMETRIC, gl.constexpr(0))),
            (_multiply, (out, bottom, ring, work, factors, COLUMN_MAJOR, SYMMETRIC, gl.constexpr(1))),
            (_load, (a, b, c, ring, work, COLUMN_MAJOR, SYMMETRIC)),
        ],
        [4, 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )


def symmetric(terms: Sum, out: Tensor) -> None:
    matrices, size, depth = terms.a.shape
    # TMA's coordinates are 32-bit.
    if not schedule.suits_pairs(matrices, size, multiprocessors(out.device)) or depth >= 2**31 - 64:
        portable.symmetric(terms, out)
        return
    # Being symmetric, c reads the same either way round.
    if terms.c is not None and terms.c.stride(1) == 1:
        terms = terms._replace(c=terms.c.mT)
    _launch(terms, out, schedule.count_pairs(size), True)


def general(terms: Sum, out: Tensor) -> None:
    """It takes no `diagonal`."""
    matrices, rows, columns = out.shape
    tiles = ceil_div(rows, 128) * ceil_div(columns, 256)
    if rows <= 64 or 2 * matrices * tiles < multiprocessors(out.device):
        portable.general(terms, out)
    else:
        _launch(terms, out, tiles, False)


def _launch(terms: Sum, out: Tensor, tiles: int, is_symmetric: bool) -> None:
    a, b, c = terms[:3]
    matrices, rows, depth = a.shape
    column_major = a.stride(1) == b.stride(1) == 1
    left = addressable(a.mT if column_major else a)
    right = left if b is a else addressable(b.mT if column_major else b)
    target = out if is_addressable(out) else empty_addressable(out)
    squares = tiled(target, 64, 64)
    addend = tiled(left if c is None else addressable(c), 64, 64)
    work = (matrices * tiles, tiles, ceil_div(rows, 128), depth, 0 if c is None else 4)
    arguments = (
        *(tiled(left, 64, 64), tiled(right, *((64, 128) if column_major else (128, 64))), addend, squares),
        *(*terms.factors(), *work, matrices - 1 if terms.backwards else 0),
    )
    programs, constants = min(matrices * tiles, multiprocessors(out.device)), (column_major, is_symmetric)
    launch(
        out.device, Launch(hopper_symmetric_gemm, programs, arguments, constants, registers=LAUNCH_REGISTERS)
    )
    if target is not out:
        out.copy_(target)
