"""The bfloat16 GEMM with two more warps, the courier, which settles a tile while the next is summed."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.fused import plans
from narrowgauge.fused.matmul_reduce import settling
from narrowgauge.fused.matmul_reduce.settling import Method, Target
from narrowgauge.fused.pacing import Pace, keep_pace
from narrowgauge.gemm.hopper.bf16 import MMA, mainloop, make_pipeline, producer
from narrowgauge.gemm.hopper.launchers import bf16_operands
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, LAUNCH_REGISTERS, make_barriers
from narrowgauge.gemm.schedule import Problem, TileCoord, TileRange, tile_coord
from narrowgauge.runtime.launch import Launch

# The courier, which shares the loader's warpgroup, needs as many registers as the multipliers.
_REGISTERS = gl.constexpr(LAUNCH_REGISTERS)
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
    line = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    return line, gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _multiply(
    pipeline: gl.tuple, work: Work, depth: gl.tensor, own: gl.tuple, WARPGROUP: gl.constexpr
) -> None:
    state, rank, step = own
    stage, phase, turn = 0, 0, 1
    for _tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        step += 1
        slot = settling.slot(state, step, rank, work.target) + WARPGROUP * 64 * BLOCK_N
        acc = gl.zeros([64, BLOCK_N], gl.float32, MMA)
        acc, stage, phase = mainloop(acc, pipeline, stage, phase, depth, False, WARPGROUP)
        sides = gl.split(acc.to(slot.dtype.element_ty).reshape([64, 2, 128]).permute((0, 2, 1)))
        line, column = _indices(64, 128, _HALF_ROWS)
        mbarrier.wait(work.may_send, turn)
        for side in gl.static_range(2):
            gl.store(slot + line * BLOCK_N + side * 128 + column, gl.convert_layout(sides[side], _HALF_ROWS))
        channels.gather_threads()
        mbarrier.arrive(work.sent)
        turn ^= 1


@gluon.jit
def _courier(state: gl.tensor, tag: gl.tensor, work: Work, METHOD: gl.constexpr) -> None:
    channel = channels.begin_with(state, tag, gl.arange(0, channels.LANES, _FLAT))
    line, column = _indices(METHOD.height // 4, BLOCK_N, _ROWS)
    more_lines = _indices(16, BLOCK_N, _ROWS)[0]
    turn, before = 0, TileCoord(0, 0, 0, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        coord = tile_coord(tile, work.problem, BLOCK_N, METHOD.group_m, False)
        mbarrier.wait(work.sent, turn)
        channel = channels.barrier(channel)
        mbarrier.arrive(work.may_send)
        settling.settle(channel, work.target, coord, before, line, more_lines, column, METHOD)
        turn, before = turn ^ 1, coord
    settling.finish(channel, work.target, before, more_lines, column, METHOD)


@gluon.jit(do_not_specialize=["depth", "shard", "tiles", "paced_tiles", "tag"])
def hopper_gemm_reduce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: gl.tensor,
    depth: gl.tensor,
    shard: gl.tensor,
    columns: gl.tensor,
    tiles: gl.tensor,
    begun: gl.tensor,
    paced_tiles: gl.tensor,
    state: gl.tensor,
    tag: gl.int64,
    METHOD: gl.constexpr,
) -> None:
    GROUP_M: gl.constexpr = METHOD.group_m
    WAIT: gl.constexpr = keep_pace
    STRIPS: gl.constexpr = METHOD.strips
    pipeline, own = make_pipeline(a, b, 4), channels.peek(state)
    may_send, sent = make_barriers(1, 1)
    problem, pace = Problem(None, 1, shard * STRIPS, columns), Pace(begun, paced_tiles)
    loads = (pipeline, problem, TileRange(0, tiles), depth)
    work = Work(problem, tiles, Target(out, shard, columns), may_send.index(0), sent.index(0))
    gl.warp_specialize(
        [
            (_multiply, (pipeline, work, depth, own, gl.constexpr(0))),
            (_multiply, (pipeline, work, depth, own, gl.constexpr(1))),
            (_courier, (state, tag, work, METHOD)),
            (producer, (a, b, loads, pace, WAIT, GROUP_M, gl.constexpr(False), STRIPS)),
        ],
        [4, 2, 1],
        [_REGISTERS, _REGISTERS, _REGISTERS],
    )


def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    if not len(b):
        # TMA cannot describe a tensor without elements.
        a, b = a.new_zeros(len(a), 16), b.new_zeros(16, b.shape[1])
    space, (rows, depth), columns = transport.workspace, a.shape, b.shape[1]
    method, shard = Method.choose(space, len(out) < rows), rows // space.ranks
    tiles = method.count_tiles(shard, columns, BLOCK_N.value)
    operands = bf16_operands(a.unflatten(0, (space.ranks, shard)), b, method.strips)
    pace = (a.new_zeros(1, dtype=torch.int32), plans.paced_tiles(tiles, depth * a.itemsize))
    arguments = (*operands, out, depth, shard, columns, tiles, *pace, space.state, tag)
    programs = min(tiles, space.blocks)
    transport.launch(Launch(hopper_gemm_reduce, programs, arguments, (method,), registers=LAUNCH_REGISTERS))
