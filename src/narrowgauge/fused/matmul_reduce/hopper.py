"""The bfloat16 GEMM with two more warps, the courier, which settles a tile while the next is summed."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.launch import Launch
from narrowgauge.fused import plans
from narrowgauge.fused.matmul_reduce import settling
from narrowgauge.fused.matmul_reduce.settling import Target
from narrowgauge.gemm.hopper.bf16 import MMA, add_products, load_tiles, make_ring
from narrowgauge.gemm.hopper.launchers import bf16_operands
from narrowgauge.gemm.hopper.ring import LAUNCH_REGISTERS, TILE_WIDTH, make_barriers
from narrowgauge.gemm.schedule import Place, Problem, Share, locate

# The multipliers give up what they can. The courier and the loader share a warpgroup, and so a count.
_MULTIPLIER_REGISTERS, _COURIER_REGISTERS = gl.constexpr(184), gl.constexpr(136)
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [2, 1], [1, 0]))
_HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


class Work(NamedTuple):
    problem: Problem
    tiles: gl.tensor
    target: Target
    may_send: gl.shared_memory_descriptor  # the courier has passed the barrier of the tile before
    sent: gl.shared_memory_descriptor  # both warpgroups have written their rows of this one


@gluon.jit
def _indices(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(
        0, WIDTH, gl.SliceLayout(0, LAYOUT)
    )[None, :]


@gluon.jit
def _multiply(
    ring: gl.tuple,
    work: Work,
    depth: gl.tensor,
    own: gl.tuple,
    RANKS: gl.constexpr,
    BAND: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    state, rank, step = own
    stage, lap, turn = 0, 0, 1
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        sums = gl.zeros([64, TILE_WIDTH], gl.float32, MMA)
        place, step = locate(tile, work.problem, TILE_WIDTH, BAND, False), step + 1
        theirs = settling.cell(state, step, place.row // work.target.shard, rank, work.target, RANKS)
        sums, stage, lap = add_products(sums, ring, stage, lap, depth, False, HALF)
        sides = gl.split(sums.to(theirs.dtype.element_ty).reshape([64, 2, 128]).permute((0, 2, 1)))
        line, column = _indices(64, 128, _HALF_ROWS)
        line += HALF * 64
        mbarrier.wait(work.may_send, turn)
        for side in gl.static_range(2):
            values = gl.convert_layout(sides[side], _HALF_ROWS)
            gl.store(
                theirs + line * TILE_WIDTH + side * 128 + column, values, line < place.row_end - place.row
            )
        channels.gather_threads()
        mbarrier.arrive(work.sent)
        turn ^= 1


@gluon.jit
def _courier(
    state: gl.tensor,
    tag: gl.tensor,
    work: Work,
    RANKS: gl.constexpr,
    BAND: gl.constexpr,
    SCATTERS: gl.constexpr,
) -> None:
    channel = channels.begin_with(state, tag, gl.arange(0, channels.LANES, _FLAT))
    line, column = _indices(4 if RANKS > 4 else 8 if RANKS > 2 else 16, TILE_WIDTH, _ROWS)
    many_lines = _indices(32, TILE_WIDTH, _ROWS)[0]
    turn, before = 0, Place(0, 0, 0, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        place = locate(tile, work.problem, TILE_WIDTH, BAND, False)
        mbarrier.wait(work.sent, turn)
        channel = channels.barrier(channel)
        mbarrier.arrive(work.may_send)
        settling.add_up(channel, work.target, place, line, column, RANKS, SCATTERS)
        if not SCATTERS:
            settling.collect(channel, work.target, before, many_lines, column, RANKS)
            before = place
        turn ^= 1
    if not SCATTERS:
        channel = channels.barrier(channel)
        settling.collect(channel, work.target, before, many_lines, column, RANKS)
    settling.close(channel, work.target, gl.arange(0, 512, _FLAT), SCATTERS)


@gluon.jit(do_not_specialize=["depth", "rows", "shard", "tiles", "tag"])
def hopper_gemm_reduce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: gl.tensor,
    depth: gl.tensor,
    rows: gl.tensor,
    shard: gl.tensor,
    columns: gl.tensor,
    tiles: gl.tensor,
    state: gl.tensor,
    tag: gl.int64,
    RANKS: gl.constexpr,
    BAND: gl.constexpr,
    SCATTERS: gl.constexpr,
) -> None:
    ring = make_ring(a, b, 4)
    may_send, sent = make_barriers(1, 1)
    problem, own = Problem(None, RANKS, shard, columns), channels.peek(state)
    work = Work(problem, tiles, Target(out, rows, shard, columns), may_send.index(0), sent.index(0))
    gl.warp_specialize(
        [
            (_multiply, (ring, work, depth, own, RANKS, BAND, gl.constexpr(0))),
            (_multiply, (ring, work, depth, own, RANKS, BAND, gl.constexpr(1))),
            (_courier, (state, tag, work, RANKS, BAND, SCATTERS)),
            (
                load_tiles,
                (a, b, ring, problem, Share(tiles * 0, tiles), depth, None, BAND, gl.constexpr(False)),
            ),
        ],
        [4, 2, 1],
        [_MULTIPLIER_REGISTERS, _COURIER_REGISTERS, _COURIER_REGISTERS],
    )


def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    if not len(b):
        # TMA cannot describe a tensor without elements.
        a, b = a.new_zeros(len(a), 16), b.new_zeros(16, b.shape[1])
    space, (rows, depth), columns = transport.workspace, a.shape, b.shape[1]
    shard = ceil_div(rows, space.ranks)
    tiles = space.ranks * ceil_div(shard, BLOCK) * ceil_div(columns, TILE_WIDTH.value)
    arguments = (*bf16_operands(a, b), out, depth, rows, shard, columns, tiles, space.state, tag)
    constants = (space.ranks, plans.band(space.blocks), len(out) < rows)
    programs = min(tiles, space.blocks)
    transport.launch(Launch(hopper_gemm_reduce, programs, arguments, constants, registers=LAUNCH_REGISTERS))
