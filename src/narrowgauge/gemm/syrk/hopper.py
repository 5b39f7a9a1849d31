"""SYRK in Gluon: a producer warp, and two consumer warpgroups with 64 rows of two 128x128 blocks each.

Everything moves in 64x64 TMA boxes. Those of `c` arrive through the operands' pipeline, in two more stages
after a tile's last K-block. The kernel also computes full GEMMs.

Either operand may be read as stored or transposed, and may switch partway along K. That serves row-major and
column-major operands, and symmetric ones of which only the lower blocks were written. If 64 divides their
width, the last kind are stored in strips of 64 columns, so that each box is contiguous. In a 256x256 matrix:

    elements 0-4095        rows 0-63 of columns 0-63
    elements 4096-16383    rows 64-255 of columns 0-63
    elements 16384-20479   rows 0-63 of columns 64-127, and so on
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
from narrowgauge.gemm.hopper import tickets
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
    uniform,
)
from narrowgauge.gemm.schedule import swizzle_tile
from narrowgauge.gemm.syrk import SyrkArgs, new_counter, portable, tiles
from narrowgauge.gemm.syrk.schedule import locate_pair, needs_mirror
from narrowgauge.runtime.compat import gluon as compat
from narrowgauge.runtime.launch import Launch, launch

_STAGES = gl.constexpr(4)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_BOX = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_STRIP = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
# How the operands are stored.
_ROW_MAJOR, _COLUMN_MAJOR, _LOWER_BLOCKS = map(gl.constexpr, range(3))


class Pipeline(NamedTuple):
    a_boxes: gl.shared_memory_descriptor  # for each stage, one for each consumer
    b_boxes: gl.shared_memory_descriptor  # for each stage, two for each block
    tile_info: gl.shared_memory_descriptor  # the tile and the next one's index, in its first stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Work(NamedTuple):
    tiles: gl.tensor
    tiles_per_matrix: gl.tensor
    blocks: gl.tensor  # down one matrix
    k: gl.tensor
    addends: gl.tensor  # blocks of c in a tile: 2, or 0 without c
    flip: gl.tensor  # the last matrix, to go backwards, or else 0
    storage: gl.tensor
    mirror_all: gl.tensor  # 1 to store every block's transpose too


class Tile(NamedTuple):
    matrix: gl.tensor
    row: gl.tensor
    first: gl.tensor  # each block's first column
    second: gl.tensor
    a_switch: gl.tensor  # the k from which each operand is read transposed. b's is never the later
    b_switch: gl.tensor


class Scalars(NamedTuple):
    alpha: gl.tensor
    beta: gl.tensor
    diagonal: gl.tensor


@gluon.jit
def _locate(index: gl.tensor, work: Work, TRIANGULAR: gl.constexpr) -> Tile:
    matrix = index // work.tiles_per_matrix
    index -= matrix * work.tiles_per_matrix
    if TRIANGULAR:
        # Some tiles store more than others. Without the shift, a program may meet the same one in every wave.
        row, first, second = locate_pair((index + matrix) % work.tiles_per_matrix, work.blocks)
    else:
        row, pair = swizzle_tile(index, work.blocks, work.tiles_per_matrix // work.blocks, 16)
        first, second = 2 * pair, 2 * pair + 1
    dense_switch = gl.where(work.storage == _COLUMN_MAJOR, 0, work.k)
    is_lower = work.storage == _LOWER_BLOCKS
    a_switch = gl.where(is_lower, gl.minimum(row * 128 + 128, work.k), dense_switch)
    b_switch = gl.where(is_lower, gl.minimum(first * 128 + 128, work.k), dense_switch)
    return Tile(gl.abs(work.flip - matrix), row * 128, first * 128, second * 128, a_switch, b_switch)


@gluon.jit
def _column_of(tile: Tile, box: gl.tensor) -> gl.tensor:
    return gl.where(box < 2, tile.first, tile.second) + box % 2 * 64


@gluon.jit
def _box_coords(
    stack: tma.tensor_descriptor, matrix: gl.tensor, row: gl.tensor, column: gl.tensor
) -> gl.tuple:
    """A box's TMA coordinates in a stack from `_describe`."""
    in_strips = stack.shape[1] > 1
    return matrix, gl.where(in_strips, column >> 6, 0), row, gl.where(in_strips, 0, column)


@gluon.jit
def _load_box(
    source: tma.tensor_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    transposed: gl.tensor,
    ready: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    coords = _box_coords(source, matrix, gl.where(transposed, column, row), gl.where(transposed, row, column))
    compat.tma_load(source, coords, ready, target)


@gluon.jit
def _producer(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    pipeline: Pipeline,
    work: Work,
    counter: gl.tensor,
    TRIANGULAR: gl.constexpr,
) -> None:
    stage, phase, index = 0, 1, gl.program_id(0)
    while index < work.tiles:
        requested = tickets.request(counter)
        tile = _locate(index, work, TRIANGULAR)
        index = gl.num_programs(0) + tickets.take(counter, requested, work.tiles)
        info = pack_tile_info(
            (tile.matrix, tile.row, tile.first, tile.second, tile.a_switch, tile.b_switch, index)
        )
        for k0 in range(0, work.k, 64):
            mbarrier.wait(pipeline.empty.index(stage), phase)
            if k0 == 0:
                pipeline.tile_info.index(stage).store(info)
            ready = pipeline.full.index(stage)
            mbarrier.expect(ready, 6 * a.block_type.nbytes)
            for half in gl.static_range(2):
                target = pipeline.a_boxes.index(2 * stage + half)
                _load_box(a, tile.matrix, tile.row + 64 * half, k0, k0 >= tile.a_switch, ready, target)
            for side in gl.static_range(4):
                target = pipeline.b_boxes.index(4 * stage + side)
                _load_box(b, tile.matrix, _column_of(tile, side), k0, k0 >= tile.b_switch, ready, target)
            stage, phase = advance(stage, phase, _STAGES)
        for block in range(work.addends):
            mbarrier.wait(pipeline.empty.index(stage), phase)
            ready = pipeline.full.index(stage)
            mbarrier.expect(ready, 4 * c.block_type.nbytes)
            for part in gl.static_range(4):
                row, column = tile.row + part // 2 * 64, _column_of(tile, 2 * block + part % 2)
                target = pipeline.b_boxes.index(4 * stage + part)
                compat.tma_load(c, _box_coords(c, tile.matrix, row, column), ready, target)
            stage, phase = advance(stage, phase, _STAGES)


@gluon.jit
def _mainloop(
    state: gl.tuple,
    pipeline: Pipeline,
    start: gl.tensor,
    end: gl.tensor,
    WARPGROUP: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """An operand's major order is part of the WGMMA instruction, so each combination has its own loop."""
    acc, stage, phase = state
    dtype: gl.constexpr = pipeline.b_boxes.dtype
    strips = compat.reinterpret(
        pipeline.b_boxes, dtype, [_STAGES, 64, 256] if B_TRANSPOSED else [_STAGES, 256, 64], _STRIP
    )
    # A switch is at a K-block's boundary, unless it is at the very end.
    for k0 in range(start, end, 64):
        mbarrier.wait(pipeline.full.index(stage), phase)
        rows, columns = pipeline.a_boxes.index(2 * stage + WARPGROUP).reshape([64, 64]), strips.index(stage)
        left = rows.permute((1, 0)) if A_TRANSPOSED else rows
        right = columns if B_TRANSPOSED else columns.permute((1, 0))
        acc, stage, phase = mma_step(acc, left, right, pipeline.empty, stage, phase, k0, k0 > 0)
    return acc, stage, phase


@gluon.jit
def _box_of(acc: gl.tensor, BOX: gl.constexpr) -> gl.tensor:
    block = gl.split(acc.reshape([64, 2, 128]).permute((0, 2, 1)))[BOX // 2]
    box = gl.split(block.reshape([64, 2, 64]).permute((0, 2, 1)))[BOX % 2]
    return gl.convert_layout(box, _BOX, assert_trivial=True)


@gluon.jit
def _free_buffer(
    staging: gl.shared_memory_descriptor, stores: gl.tensor, WARPGROUP: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A consumer's stores are double-buffered, so the previous one may still be in flight."""
    tma.store_wait(1)
    return staging.index(2 * WARPGROUP + (stores & 1))


@gluon.jit
def _store_box(
    buffer: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """TMA drops what lies outside the matrix."""
    fence_async_shared()
    compat.tma_store(out, _box_coords(out, matrix, row, column), buffer)


@gluon.jit
def _store_acc(
    acc: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    coords: gl.tuple,
    diagonal: gl.tensor,
    mirror_all: gl.tensor,
    TRIANGULAR: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> gl.tensor:
    """Store a box, and its transpose if that is needed. Returns the new count of stores."""
    matrix, row, column = coords
    if TRIANGULAR and row == column:
        offs_m = gl.arange(0, 64, gl.SliceLayout(1, _BOX))[:, None]
        offs_n = gl.arange(0, 64, gl.SliceLayout(0, _BOX))[None, :]
        lower = gl.where(offs_m == offs_n, acc + diagonal, acc).to(out.dtype)
        buffer = _free_buffer(staging, stores, WARPGROUP)
        box = buffer.reshape([64, 64])
        box.permute((1, 0)).store(lower)
        box.store(gl.where(offs_m >= offs_n, lower, box.load(_BOX)))
        _store_box(buffer, out, matrix, row, column)
        stores += 1
    # The upper box of a diagonal block is stored by the other consumer, as a transpose.
    elif not TRIANGULAR or WARPGROUP == 1 or column != row + 64:
        values = acc.to(out.dtype)
        buffer = _free_buffer(staging, stores, WARPGROUP)
        buffer.reshape([64, 64]).store(values)
        _store_box(buffer, out, matrix, row, column)
        stores += 1
        if TRIANGULAR and (mirror_all != 0) | needs_mirror(row // 128, column // 128):
            buffer = _free_buffer(staging, stores, WARPGROUP)
            buffer.reshape([64, 64]).permute((1, 0)).store(values)
            _store_box(buffer, out, matrix, column, row)
            stores += 1
    return stores


@gluon.jit
def _consumer(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    pipeline: Pipeline,
    work: Work,
    scalars: Scalars,
    TRIANGULAR: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    stage, phase, stores = 0, 0, 0
    tile_acc = gl.zeros([64, 256], gl.float32, _MMA)
    index = gl.program_id(0)
    while index < work.tiles:
        mbarrier.wait(pipeline.full.index(stage), phase)
        index = uniform(read_tile_info(pipeline.tile_info.index(stage), 6, _MMA))
        tile = Tile(
            *[read_tile_info(pipeline.tile_info.index(stage), field, _MMA) for field in (0, 1, 2, 3, 4, 5)]
        )
        # The first K-block overwrites the last tile's accumulator, which is quicker than clearing it.
        state = _mainloop((tile_acc, stage, phase), pipeline, 0, tile.b_switch, WARPGROUP, False, False)
        state = _mainloop(state, pipeline, tile.b_switch, tile.a_switch, WARPGROUP, False, True)
        tile_acc, stage, phase = _mainloop(state, pipeline, tile.a_switch, work.k, WARPGROUP, True, True)
        tile_acc = warpgroup_mma_wait(0, (tile_acc,))
        mbarrier.arrive(pipeline.empty.index(previous(stage, _STAGES)))

        for box in gl.static_range(4):
            acc = _box_of(tile_acc, box) * scalars.alpha
            if work.addends > 0:
                if box % 2 == 0:
                    mbarrier.wait(pipeline.full.index(stage), phase)
                addend = pipeline.b_boxes.index(4 * stage + 2 * WARPGROUP + box % 2).reshape([64, 64])
                acc += addend.load(_BOX).to(gl.float32) * scalars.beta
                if box % 2 == 1:
                    # The producer's next TMA load must not overtake these reads.
                    fence_async_shared()
                    mbarrier.arrive(pipeline.empty.index(stage))
                    stage, phase = advance(stage, phase, _STAGES)
            coords = (tile.matrix, tile.row + WARPGROUP * 64, _column_of(tile, box))
            stores = _store_acc(
                acc, out, staging, stores, coords, scalars.diagonal, work.mirror_all, TRIANGULAR, WARPGROUP
            )
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["counter", *Work._fields])
def hopper_syrk_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    alpha: gl.tensor,
    beta: gl.tensor,
    diagonal: gl.tensor,
    counter: gl.tensor,
    tiles: gl.tensor,
    tiles_per_matrix: gl.tensor,
    blocks: gl.tensor,
    k: gl.tensor,
    addends: gl.tensor,
    flip: gl.tensor,
    storage: gl.tensor,
    mirror_all: gl.tensor,
    TRIANGULAR: gl.constexpr,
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
    work = Work(tiles, tiles_per_matrix, blocks, k, addends, flip, storage, mirror_all)
    scalars = Scalars(alpha, beta, diagonal)
    gl.warp_specialize(
        [
            (_consumer, (out, staging, pipeline, work, scalars, TRIANGULAR, gl.constexpr(0))),
            (_consumer, (out, staging, pipeline, work, scalars, TRIANGULAR, gl.constexpr(1))),
            (_producer, (a, b, c, pipeline, work, counter, TRIANGULAR)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def triangular(args: SyrkArgs, out: Tensor) -> None:
    matrices, size, k = args.a.shape
    # TMA's coordinates are 32-bit.
    if not tiles.suits_pairs(matrices, size, multiprocessors(out.device)) or k >= 2**31 - 64:
        portable.triangular(args, out)
        return
    # c is symmetric, so its transpose will do.
    if args.c is not None and args.c.stride(1) == 1:
        args = args._replace(c=args.c.mT)
    _launch(args, out, tiles.count_pairs(size), True)


def full(args: SyrkArgs, out: Tensor) -> None:
    """It takes no `diagonal`, and only whole matrices."""
    matrices, rows, columns = out.shape
    count = ceil_div(rows, 128) * ceil_div(columns, 256)
    if rows <= 64 or 2 * matrices * count < multiprocessors(out.device):
        portable.full(args, out)
    else:
        _launch(args, out, count, False)


def _describe(stack: Tensor, is_lower: bool) -> TensorDescriptor:
    """As (matrices, strips, rows, columns). A dense matrix is a single strip."""
    matrices, rows, columns = stack.shape
    in_strips = is_lower and columns % 64 == 0
    return tiled(stack.view(matrices, columns // 64, rows, 64) if in_strips else stack.unsqueeze(1), 64, 64)


def _launch(args: SyrkArgs, out: Tensor, count: int, is_triangular: bool) -> None:
    a, b, c = args[:3]
    matrices, rows, k = a.shape
    column_major = a.stride(1) == b.stride(1) == 1
    storage = _LOWER_BLOCKS if args.reads_lower else _COLUMN_MAJOR if column_major else _ROW_MAJOR
    left = addressable(a.mT if column_major else a)
    right = left if b is a else addressable(b.mT if column_major else b)
    target = out if is_addressable(out) else empty_addressable(out)
    sources = (left, right, left if c is None else addressable(c))
    stacks = (
        *(_describe(stack, args.reads_lower) for stack in sources),
        _describe(target, args.writes_lower),
    )
    work = Work(
        *(matrices * count, count, ceil_div(rows, 128), k, 0 if c is None else 2),
        *(matrices - 1 if args.backwards else 0, storage.value, int(not args.writes_lower)),
    )
    counter = new_counter(out) if args.counter is None else args.counter
    arguments = (*stacks, *args.factors(), counter, *work)
    programs = min(work.tiles, multiprocessors(out.device))
    launch(
        out.device,
        Launch(hopper_syrk_gemm, programs, arguments, (is_triangular,), registers=LAUNCH_REGISTERS),
    )
    if target is not out:
        out.copy_(target)
