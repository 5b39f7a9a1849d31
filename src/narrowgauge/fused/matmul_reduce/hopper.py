"""The bfloat16 GEMM with two communication warps, which reduce one tile while the next is computed."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowgauge.comm import traffic
from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.fused import heuristics
from narrowgauge.fused.matmul_reduce import count_bytes, reduce_epilogue
from narrowgauge.fused.matmul_reduce.reduce_epilogue import ReduceConfig, Target
from narrowgauge.fused.wave_sync import WaveSync, wait_for_wave
from narrowgauge.gemm.hopper.bf16 import MMA, mainloop, make_pipeline, producer
from narrowgauge.gemm.hopper.launchers import bf16_operands
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, LAUNCH_REGISTERS, make_barriers
from narrowgauge.gemm.schedule import Problem, TileCoord, tile_coord
from narrowgauge.runtime.launch import Launch

# The communication warps, which share the producer's warpgroup, need as many registers as the consumers.
_REGISTERS = gl.constexpr(LAUNCH_REGISTERS)
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [2, 1], [1, 0]))
_HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


class Work(NamedTuple):
    problem: Problem
    tiles: gl.tensor
    target: Target
    may_send: gl.shared_memory_descriptor  # the previous tile's cross-rank barrier has been passed
    sent: gl.shared_memory_descriptor  # both consumers have written their rows of this tile


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    offs_m = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return offs_m, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _consumer(pipeline: gl.tuple, work: Work, k: gl.tensor, own: gl.tuple, WARPGROUP: gl.constexpr) -> None:
    state, rank, step = own
    stage, phase, send_phase = 0, 0, 1
    for _tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        step += 1
        buffer = reduce_epilogue.buffer(state, step, rank, work.target) + WARPGROUP * 64 * BLOCK_N
        acc = gl.zeros([64, BLOCK_N], gl.float32, MMA)
        acc, stage, phase = mainloop(acc, pipeline, stage, phase, k, False, WARPGROUP)
        halves = gl.split(acc.to(buffer.dtype.element_ty).reshape([64, 2, 128]).permute((0, 2, 1)))
        offs_m, offs_n = _indices(64, 128, _HALF_ROWS)
        mbarrier.wait(work.may_send, send_phase)
        for half in gl.static_range(2):
            gl.store(
                buffer + offs_m * BLOCK_N + half * 128 + offs_n, gl.convert_layout(halves[half], _HALF_ROWS)
            )
        channels.sync_threads()
        mbarrier.arrive(work.sent)
        send_phase ^= 1


@gluon.jit
def _comm_warps(state: gl.tensor, tag: gl.tensor, work: Work, CONFIG: gl.constexpr) -> None:
    channel = channels.begin_with(state, tag, gl.arange(0, channels.LANES, _FLAT))
    offs_m, offs_n = _indices(CONFIG.strip_rows // 4, BLOCK_N, _ROWS)
    gather_offs_m = _indices(16, BLOCK_N, _ROWS)[0]
    send_phase, previous = 0, TileCoord(0, 0, 0, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        coord = tile_coord(tile, work.problem, BLOCK_N, CONFIG.group_m, False)
        mbarrier.wait(work.sent, send_phase)
        channel = channels.barrier(channel)
        mbarrier.arrive(work.may_send)
        reduce_epilogue.reduce_tile(
            channel, work.target, coord, previous, offs_m, gather_offs_m, offs_n, CONFIG
        )
        send_phase, previous = send_phase ^ 1, coord
    reduce_epilogue.finish(channel, work.target, previous, gather_offs_m, offs_n, CONFIG)


@gluon.jit(do_not_specialize=["k", "shard", "tiles", "synced_tiles", "tag"])
def hopper_gemm_reduce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: gl.tensor,
    k: gl.tensor,
    shard: gl.tensor,
    columns: gl.tensor,
    tiles: gl.tensor,
    begun: gl.tensor,
    synced_tiles: gl.tensor,
    state: gl.tensor,
    tag: gl.int64,
    CONFIG: gl.constexpr,
) -> None:
    GROUP_M: gl.constexpr = CONFIG.group_m
    WAIT: gl.constexpr = wait_for_wave
    STRIPS: gl.constexpr = CONFIG.strips
    pipeline, own = make_pipeline(a, b, 4), channels.peek(state)
    may_send, sent = make_barriers(1, 1)
    problem, wave = Problem(None, 1, shard * STRIPS, columns), WaveSync(begun, synced_tiles)
    loads = (pipeline, problem, k)
    work = Work(problem, tiles, Target(out, shard, columns), may_send.index(0), sent.index(0))
    gl.warp_specialize(
        [
            (_consumer, (pipeline, work, k, own, gl.constexpr(0))),
            (_consumer, (pipeline, work, k, own, gl.constexpr(1))),
            (_comm_warps, (state, tag, work, CONFIG)),
            (producer, (a, b, loads, wave, WAIT, GROUP_M, gl.constexpr(False), STRIPS)),
        ],
        [4, 2, 1],
        [_REGISTERS, _REGISTERS, _REGISTERS],
    )


@traffic.counted(count_bytes)
def multiply(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> None:
    if not len(b):
        # TMA cannot describe a tensor without elements.
        a, b = a.new_zeros(len(a), 16), b.new_zeros(16, b.shape[1])
    space, (rows, k), columns = transport.workspace, a.shape, b.shape[1]
    config, shard = ReduceConfig.choose(space, len(out) < rows), rows // space.ranks
    tiles = config.count_tiles(shard, columns, BLOCK_N.value)
    operands = bf16_operands(a.unflatten(0, (space.ranks, shard)), b, config.strips)
    wave = (a.new_zeros(1, dtype=torch.int32), heuristics.synced_tiles(tiles, k * a.itemsize))
    arguments = (*operands, out, k, shard, columns, tiles, *wave, space.state, tag)
    programs = min(tiles, space.blocks)
    transport.launch(Launch(hopper_gemm_reduce, programs, arguments, (config,), registers=LAUNCH_REGISTERS))
