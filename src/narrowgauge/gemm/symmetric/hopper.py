"""The symmetric product in Gluon: one warp loads, and two warpgroups each sum 64 rows of two 128x128 blocks.

Everything moves in 64x64 squares. Those of `c` arrive through the same ring as the operands, in two more
steps after each tile's last. The kernel also computes whole, general products.

Either operand may be read as it lies or turned over, and may turn part of the way through a sum. That serves
row-major and column-major operands, and symmetric ones of which only the lower blocks were written.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import ceil_div
from narrowgauge.gemm.hopper.descriptors import addressable, empty_addressable, is_addressable, tiled
from narrowgauge.gemm.hopper.pipeline import (
    CONSUMER_REGISTERS,
    LAUNCH_REGISTERS,
    PRODUCER_REGISTERS,
    advance,
    make_barriers,
    make_tile_info,
    mma_step,
    pack_tile_info,
    previous,
    read_tile_info,
)
from narrowgauge.gemm.schedule import swizzle_tile
from narrowgauge.gemm.symmetric import Sum, portable, tiles
from narrowgauge.gemm.symmetric.schedule import locate_pair, needs_mirror
from narrowgauge.runtime.compat import gluon as compat
from narrowgauge.runtime.launch import Launch, launch

_STAGES = gl.constexpr(4)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_STRIP = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
# How the operands are stored.
_ROW_MAJOR, _COLUMN_MAJOR, _LOWER_BLOCKS = map(gl.constexpr, range(3))


class Pipeline(NamedTuple):
    a_squares: gl.shared_memory_descriptor  # for each stage, one for each warpgroup
    b_squares: gl.shared_memory_descriptor  # for each stage, two for each block
    tile_info: gl.shared_memory_descriptor  # the tile, in its first stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Work(NamedTuple):
    tiles: gl.tensor
    tiles_per_matrix: gl.tensor
    blocks: gl.tensor  # down one matrix
    depth: gl.tensor
    addends: gl.tensor  # blocks of c in a tile: 2, or 0 without c
    flip: gl.tensor  # the last matrix, to go backwards, or else 0
    storage: gl.tensor
    whole: gl.tensor  # 1 to write every mirror image


class Tile(NamedTuple):
    matrix: gl.tensor
    row: gl.tensor
    first: gl.tensor  # each block's first column
    second: gl.tensor
    a_turn: gl.tensor  # the depth from which each operand is read turned over. b is never the later
    b_turn: gl.tensor


class Factors(NamedTuple):
    alpha: gl.tensor
    beta: gl.tensor
    diagonal: gl.tensor


@gluon.jit
def _locate(index: gl.tensor, work: Work, SYMMETRIC: gl.constexpr) -> Tile:
    matrix = index // work.tiles_per_matrix
    index -= matrix * work.tiles_per_matrix
    if SYMMETRIC:
        # Some tiles store more than others. Without the shift, a program may meet the same one in every wave.
        row, first, second = locate_pair((index + matrix) % work.tiles_per_matrix, work.blocks)
    else:
        row, pair = swizzle_tile(index, work.blocks, work.tiles_per_matrix // work.blocks, 16)
        first, second = 2 * pair, 2 * pair + 1
    dense_turn, is_lower = (
        gl.where(work.storage == _COLUMN_MAJOR, 0, work.depth),
        work.storage == _LOWER_BLOCKS,
    )
    a_turn = gl.where(is_lower, gl.minimum(row * 128 + 128, work.depth), dense_turn)
    b_turn = gl.where(is_lower, gl.minimum(first * 128 + 128, work.depth), dense_turn)
    return Tile(gl.abs(work.flip - matrix), row * 128, first * 128, second * 128, a_turn, b_turn)


@gluon.jit
def _column_of(tile: Tile, square: gl.tensor) -> gl.tensor:
    return gl.where(square < 2, tile.first, tile.second) + square % 2 * 64


@gluon.jit
def _corner(stack: tma.tensor_descriptor, matrix: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """A square's coordinates in a stack from `_describe`."""
    in_strips = stack.shape[1] > 1
    return matrix, gl.where(in_strips, column >> 6, 0), row, gl.where(in_strips, 0, column)


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    turned: gl.tensor,
    ready: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    corner = _corner(source, matrix, gl.where(turned, column, row), gl.where(turned, row, column))
    compat.tma_load(source, corner, ready, target)


@gluon.jit
def _load(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    pipeline: Pipeline,
    work: Work,
    SYMMETRIC: gl.constexpr,
) -> None:
    stage, phase = 0, 1
    for index in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = _locate(index, work, SYMMETRIC)
        for done in range(0, work.depth, 64):
            mbarrier.wait(pipeline.empty.index(stage), phase)
            if done == 0:
                pipeline.tile_info.index(stage).store(pack_tile_info(tile))
            ready = pipeline.full.index(stage)
            mbarrier.expect(ready, 6 * a.block_type.nbytes)
            for half in gl.static_range(2):
                target = pipeline.a_squares.index(2 * stage + half)
                _fetch(a, tile.matrix, tile.row + 64 * half, done, done >= tile.a_turn, ready, target)
            for side in gl.static_range(4):
                target = pipeline.b_squares.index(4 * stage + side)
                _fetch(b, tile.matrix, _column_of(tile, side), done, done >= tile.b_turn, ready, target)
            stage, phase = advance(stage, phase, _STAGES)
        for block in range(work.addends):
            mbarrier.wait(pipeline.empty.index(stage), phase)
            ready = pipeline.full.index(stage)
            mbarrier.expect(ready, 4 * c.block_type.nbytes)
            for part in gl.static_range(4):
                row, column = tile.row + part // 2 * 64, _column_of(tile, 2 * block + part % 2)
                target = pipeline.b_squares.index(4 * stage + part)
                compat.tma_load(c, _corner(c, tile.matrix, row, column), ready, target)
            stage, phase = advance(stage, phase, _STAGES)


@gluon.jit
def _add_steps(
    state: gl.tuple,
    pipeline: Pipeline,
    start: gl.tensor,
    end: gl.tensor,
    WARPGROUP: gl.constexpr,
    A_TURNED: gl.constexpr,
    B_TURNED: gl.constexpr,
) -> gl.tuple:
    """The way round of each operand is part of the instruction, so each combination has a loop of its own."""
    acc, stage, phase = state
    dtype: gl.constexpr = pipeline.b_squares.dtype
    strips = compat.reinterpret(
        pipeline.b_squares, dtype, [_STAGES, 64, 256] if B_TURNED else [_STAGES, 256, 64], _STRIP
    )
    # A turn is on a whole step, unless it is at the very end.
    for done in range(start, end, 64):
        mbarrier.wait(pipeline.full.index(stage), phase)
        rows, columns = pipeline.a_squares.index(2 * stage + WARPGROUP).reshape([64, 64]), strips.index(stage)
        left = rows.permute((1, 0)) if A_TURNED else rows
        right = columns if B_TURNED else columns.permute((1, 0))
        acc, stage, phase = mma_step(acc, left, right, pipeline.empty, stage, phase, done, done > 0)
    return acc, stage, phase


@gluon.jit
def _square_of(acc: gl.tensor, SQUARE: gl.constexpr) -> gl.tensor:
    block = gl.split(acc.reshape([64, 2, 128]).permute((0, 2, 1)))[SQUARE // 2]
    square = gl.split(block.reshape([64, 2, 64]).permute((0, 2, 1)))[SQUARE % 2]
    return gl.convert_layout(square, _SQUARE, assert_trivial=True)


@gluon.jit
def _free_buffer(
    staging: gl.shared_memory_descriptor, stores: gl.tensor, WARPGROUP: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A warpgroup's stores alternate between two buffers, so the one before may go on."""
    tma.store_wait(1)
    return staging.index(2 * WARPGROUP + (stores & 1))


@gluon.jit
def _send(
    buffer: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """TMA drops what lies outside the matrix."""
    fence_async_shared()
    compat.tma_store(out, _corner(out, matrix, row, column), buffer)


@gluon.jit
def _write(
    acc: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    corner: gl.tuple,
    diagonal: gl.tensor,
    whole: gl.tensor,
    SYMMETRIC: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> gl.tensor:
    """Store a square, and its mirror image if that is needed. Returns the new count of stores."""
    matrix, row, column = corner
    if SYMMETRIC and row == column:
        down = gl.arange(0, 64, gl.SliceLayout(1, _SQUARE))[:, None]
        across = gl.arange(0, 64, gl.SliceLayout(0, _SQUARE))[None, :]
        lower = gl.where(down == across, acc + diagonal, acc).to(out.dtype)
        buffer = _free_buffer(staging, stores, WARPGROUP)
        square = buffer.reshape([64, 64])
        square.permute((1, 0)).store(lower)
        square.store(gl.where(down >= across, lower, square.load(_SQUARE)))
        _send(buffer, out, matrix, row, column)
        stores += 1
    # The upper square of a block on the diagonal is the other warpgroup's mirror image.
    elif not SYMMETRIC or WARPGROUP == 1 or column != row + 64:
        values = acc.to(out.dtype)
        buffer = _free_buffer(staging, stores, WARPGROUP)
        buffer.reshape([64, 64]).store(values)
        _send(buffer, out, matrix, row, column)
        stores += 1
        if SYMMETRIC and (whole != 0) | needs_mirror(row // 128, column // 128):
            buffer = _free_buffer(staging, stores, WARPGROUP)
            buffer.reshape([64, 64]).permute((1, 0)).store(values)
            _send(buffer, out, matrix, column, row)
            stores += 1
    return stores


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    pipeline: Pipeline,
    work: Work,
    factors: Factors,
    SYMMETRIC: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    stage, phase, stores = 0, 0, 0
    total = gl.zeros([64, 256], gl.float32, _MMA)
    for _index in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        mbarrier.wait(pipeline.full.index(stage), phase)
        tile = Tile(
            *[read_tile_info(pipeline.tile_info.index(stage), field, _MMA) for field in (0, 1, 2, 3, 4, 5)]
        )
        # The first step overwrites the last tile's sums, which is quicker than clearing them.
        state = _add_steps((total, stage, phase), pipeline, 0, tile.b_turn, WARPGROUP, False, False)
        state = _add_steps(state, pipeline, tile.b_turn, tile.a_turn, WARPGROUP, False, True)
        total, stage, phase = _add_steps(state, pipeline, tile.a_turn, work.depth, WARPGROUP, True, True)
        total = warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(pipeline.empty.index(previous(stage, _STAGES)))

        for square in gl.static_range(4):
            acc = _square_of(total, square) * factors.alpha
            if work.addends > 0:
                if square % 2 == 0:
                    mbarrier.wait(pipeline.full.index(stage), phase)
                addend = pipeline.b_squares.index(4 * stage + 2 * WARPGROUP + square % 2).reshape([64, 64])
                acc += addend.load(_SQUARE).to(gl.float32) * factors.beta
                if square % 2 == 1:
                    # The loader's next copy must not overtake these reads.
                    fence_async_shared()
                    mbarrier.arrive(pipeline.empty.index(stage))
                    stage, phase = advance(stage, phase, _STAGES)
            corner = (tile.matrix, tile.row + WARPGROUP * 64, _column_of(tile, square))
            stores = _write(
                acc, out, staging, stores, corner, factors.diagonal, work.whole, SYMMETRIC, WARPGROUP
            )
    tma.store_wait(0)


@gluon.jit(do_not_specialize=Work._fields)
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
    storage: gl.tensor,
    whole: gl.tensor,
    SYMMETRIC: gl.constexpr,
) -> None:
    full, empty = make_barriers(_STAGES, 1)
    pipeline = Pipeline(
        gl.allocate_shared_memory(a.dtype, [2 * _STAGES, 1, 1, 64, 64], a.layout),
        gl.allocate_shared_memory(b.dtype, [4 * _STAGES, 1, 1, 64, 64], b.layout),
        make_tile_info(_STAGES),
        full,
        empty,
    )
    staging = gl.allocate_shared_memory(out.dtype, [4, 1, 1, 64, 64], out.layout)
    work = Work(tiles, tiles_per_matrix, blocks, depth, addends, flip, storage, whole)
    factors = Factors(alpha, beta, diagonal)
    gl.warp_specialize(
        [
            (_multiply, (out, staging, pipeline, work, factors, SYMMETRIC, gl.constexpr(0))),
            (_multiply, (out, staging, pipeline, work, factors, SYMMETRIC, gl.constexpr(1))),
            (_load, (a, b, c, pipeline, work, SYMMETRIC)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def symmetric(terms: Sum, out: Tensor) -> None:
    matrices, size, depth = terms.a.shape
    # TMA's coordinates are 32-bit.
    if not tiles.suits_pairs(matrices, size, multiprocessors(out.device)) or depth >= 2**31 - 64:
        portable.symmetric(terms, out)
        return
    # Being symmetric, c reads the same either way round.
    if terms.c is not None and terms.c.stride(1) == 1:
        terms = terms._replace(c=terms.c.mT)
    _launch(terms, out, tiles.count_pairs(size), True)


def general(terms: Sum, out: Tensor) -> None:
    """It takes no `diagonal`, and only whole matrices."""
    matrices, rows, columns = out.shape
    count = ceil_div(rows, 128) * ceil_div(columns, 256)
    if rows <= 64 or 2 * matrices * count < multiprocessors(out.device):
        portable.general(terms, out)
    else:
        _launch(terms, out, count, False)


def _describe(stack: Tensor, is_lower: bool) -> TensorDescriptor:
    """As (matrices, strips, rows, columns). In strips of 64 columns, each square is one run of memory."""
    matrices, rows, columns = stack.shape
    in_strips = is_lower and columns % 64 == 0
    return tiled(stack.view(matrices, columns // 64, rows, 64) if in_strips else stack.unsqueeze(1), 64, 64)


def _launch(terms: Sum, out: Tensor, count: int, is_symmetric: bool) -> None:
    a, b, c = terms[:3]
    matrices, rows, depth = a.shape
    column_major = a.stride(1) == b.stride(1) == 1
    storage = _LOWER_BLOCKS if terms.reads_lower else _COLUMN_MAJOR if column_major else _ROW_MAJOR
    left = addressable(a.mT if column_major else a)
    right = left if b is a else addressable(b.mT if column_major else b)
    target = out if is_addressable(out) else empty_addressable(out)
    sources = (left, right, left if c is None else addressable(c))
    stacks = (
        *(_describe(stack, terms.reads_lower) for stack in sources),
        _describe(target, terms.writes_lower),
    )
    work = Work(
        *(matrices * count, count, ceil_div(rows, 128), depth, 0 if c is None else 2),
        *(matrices - 1 if terms.backwards else 0, storage.value, int(not terms.writes_lower)),
    )
    arguments = (*stacks, *terms.factors(), *work)
    programs = min(work.tiles, multiprocessors(out.device))
    launch(
        out.device,
        Launch(hopper_symmetric_gemm, programs, arguments, (is_symmetric,), registers=LAUNCH_REGISTERS),
    )
    if target is not out:
        out.copy_(target)
