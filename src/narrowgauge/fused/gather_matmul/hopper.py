"""All-gather + GEMM on Hopper: the usual GEMMs, with two communication warps that gather a's rows."""

from collections.abc import Hashable

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.comm.views import as_flat
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.operand import Operand, as_blockwise
from narrowgauge.fused import heuristics
from narrowgauge.fused.gather_matmul.comm_warps import Gather, fetch, poison_if_faulty, wait_for_rows
from narrowgauge.fused.wave_sync import WaveSync
from narrowgauge.gemm.hopper import bf16 as bf16_gemm
from narrowgauge.gemm.hopper import fp8 as fp8_gemm
from narrowgauge.gemm.hopper import launchers
from narrowgauge.gemm.hopper.descriptors import empty_addressable, is_addressable, ragged
from narrowgauge.gemm.hopper.epilogue import make_staging
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, CONSUMER_REGISTERS, LAUNCH_REGISTERS, PRODUCER_REGISTERS
from narrowgauge.gemm.schedule import Problem
from narrowgauge.gemm.tiles import hopper_tiles
from narrowgauge.runtime.launch import Launch

_NO, _TOP, _BOTTOM, _ONE_STRIP = map(gl.constexpr, (False, 0, 1, 1))


@gluon.jit(
    do_not_specialize=["k", "shards", "rows", "columns", "synced_tiles", "out_count", "fetchers", "tag"]
)
def hopper_gather_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    k: gl.tensor,
    shards: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    synced_tiles: gl.tensor,
    out_start: gl.tensor,
    out_count: gl.int64,
    shard: gl.tensor,
    gathered: gl.tensor,
    counters: gl.tensor,
    row_length: gl.tensor,
    fetchers: gl.tensor,
    fetch_words: gl.tensor,
    state: gl.tensor,
    offsets: gl.tensor,
    tag: gl.int64,
    STAGES: gl.constexpr,
    GROUP_M: gl.constexpr,
) -> None:
    """In FP8 if there are scales. No tile can start before the first round, so all registers go to that."""
    WAIT: gl.constexpr = wait_for_rows
    gather = Gather(
        shard, gathered, counters + 1, rows, row_length, fetchers, fetch_words, state, offsets, tag
    )
    wait_args = (gather, WaveSync(counters, synced_tiles))
    fetch(gather, True, 8192)
    problem = Problem(None, shards, rows, columns)
    if a_scale is None:
        pipeline, staging = bf16_gemm.make_pipeline(a, b, STAGES), make_staging(out)
        work, top, bottom = (pipeline, problem, k), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (bf16_gemm.consumer, (out, top, None, None, None, work, GROUP_M, _NO, _TOP)),
                (bf16_gemm.consumer, (out, bottom, None, None, None, work, GROUP_M, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(4096))),
                (bf16_gemm.producer, (a, b, work, wait_args, WAIT, GROUP_M, _NO, _ONE_STRIP)),
            ],
            [4, 2, 1],
            [184, 136, 136],
        )
    else:
        pipeline, staging = fp8_gemm.make_pipeline(a, b, STAGES), make_staging(out)
        fp8_work, top, bottom = (pipeline, problem), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (fp8_gemm.consumer, (out, top, None, fp8_work, _NO, _TOP)),
                (fp8_gemm.consumer, (out, bottom, None, fp8_work, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(1024))),
                (fp8_gemm.producer, (a, b, a_scale, b_scale, fp8_work, wait_args, WAIT, GROUP_M, _NO)),
            ],
            [4, 2, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    poison_if_faulty(gather, out_start, out_count)


def multiply(
    transport: Symmetric, a: Tensor, b: Tensor | Operand, scales: Tensor | None, out: Tensor, about: Hashable
) -> None:
    """For FP8, `scales` are those of all ranks' rows."""
    space, source, (rows, k), columns = transport.workspace, transport.prepare(a), a.shape, out.shape[1]
    gathered, row_length = a.new_empty((len(out), k)), k * a.itemsize // 4
    target = out if is_addressable(out) else empty_addressable(out)
    if isinstance(b, Tensor):
        operands, b_scale = launchers.bf16_operands(gathered, b), None
    elif scales is not None:
        operands, b_scale = launchers.fp8_operands(as_blockwise(gathered[None], scales[None], 1), b), b.scale
    fetchers = heuristics.count_fetchers(space.blocks)
    fetch_words = heuristics.fetch_words(row_length, space.ranks, space.blocks)
    # One for the wave barrier, then one for each round.
    counters = a.new_zeros(1 + ceil_div(rows * row_length, fetch_words * fetchers), dtype=torch.int32)
    tiles = space.ranks * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK_N.value)
    words = as_flat(source.tensor, torch.int32), as_flat(gathered, torch.int32)
    tag = transport.make_tag("all_gather_matmul", a.dtype, about, source.identity)
    arguments = (
        *(*operands, ragged(target, columns, target.stride(0), 64, 128), scales, b_scale, k),
        *(space.ranks, rows, columns, heuristics.synced_tiles(tiles, 4 * row_length)),
        *(target, len(target) * target.stride(0)),
        *(*words, counters, row_length, fetchers, fetch_words),
        *(space.state, source.offsets, tag),
    )
    constants = (hopper_tiles(out.itemsize).stages, heuristics.group_m(space.blocks))
    transport.launch(
        Launch(hopper_gather_gemm, space.blocks, arguments, constants, registers=LAUNCH_REGISTERS)
    )
    if target is not out:
        out.copy_(target)
