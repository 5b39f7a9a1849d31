"""The all-gather in front of a product: it keeps FP8 narrow, and says how many rows have come."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.rounds import Source
from narrowgauge.comm.kernels.tiles import Pieces
from narrowgauge.comm.symmetric import plans
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.elements import writes_fp8
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.launch import Launch
from narrowgauge.gemm.schedule import PROGRESS_LANES


@triton.jit
def _announce(progress: tl.tensor, rows: tl.tensor) -> None:
    """The blocks share out the counters, so that the product need not know how many blocks there are."""
    if progress is not None:
        lane = tl.arange(0, PROGRESS_LANES)
        tl.debug_barrier()
        tl.atomic_xchg(progress + lane, rows, lane % tl.num_programs(0) == tl.program_id(0), sem="release")


@triton.jit(do_not_specialize=["rows", "tag", "tile_count", "round_length"])
def portable_fetch_rows(
    a: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    progress: tl.tensor,
    rows: tl.int64,
    depth: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """`scales` are dense, with a line for each panel."""
    TILE: tl.constexpr = METHOD.height * METHOD.width
    channel, source = (
        channels.begin(state, tag),
        Source(tiles.whole(a, rows * depth, METHOD.width), offsets, None),
    )
    target, stride = (
        Pieces(out, rows * depth, rows * depth, 0, (), METHOD.width),
        tl.num_programs(0) * round_length,
    )
    _announce(progress, 0)
    for first in range(tl.program_id(0) * round_length, tile_count, stride):
        end = tl.minimum(first + round_length, tile_count)
        if offsets is None or first < stride:
            channel = rounds.offer(channel, source, first, end, METHOD)
        if progress is not None:
            # Every peer's block is running by now, so the product's blocks cannot keep one out.
            cuda.gdc_launch_dependents()
        for tile in range(first, end):
            if scales is None:
                values = [
                    rounds.fetch(channel, source, rank, first, tile, METHOD) for rank in METHOD.each_rank
                ]
                for rank in tl.static_range(len(values)):
                    tiles.store(target, rank, tile, values[rank], METHOD)
            else:
                cells = [rounds.cell(channel, 0, rank, tile - first, METHOD) for rank in METHOD.each_rank]
                casts = [tiles.get_narrow(cell, source.pieces, 0, tile, METHOD) for cell in cells]
                line, panels = tile * METHOD.height + tl.arange(0, METHOD.height)[:, None], depth // 128
                places = scales + line % panels * (METHOD.ranks * rows) + line // panels
                for rank in tl.static_range(len(casts)):
                    tiles.store(target, rank, tile, casts[rank][0], METHOD)
                    tl.store(places + rank * rows, casts[rank][1], line < rows * panels)
        if first + stride < tile_count:
            _announce(progress, (tl.cast(first + stride, tl.int64) * TILE // depth).to(tl.int32))
    if offsets is not None:
        channel = channels.barrier(channel)
    rounds.close(channel, out, METHOD.ranks * rows * depth)
    _announce(progress, rows.to(tl.int32))


def fetch(
    transport: Symmetric, a: Tensor, out: Tensor, scales: Tensor | None, progress: Tensor | None, blocks: int
) -> None:
    """With `scales`, `out` is FP8."""
    space, wire = transport.workspace, None if scales is None else "fp8"
    source = transport.prepare(a, wire)
    method = plans.choose_method(space.ranks, a.itemsize, wire=wire, native=writes_fp8(a.device))
    plan = plans.plan_rounds(method, ceil_div(a.numel(), method.width), blocks, is_staged=True)
    tag = transport.make_tag("all_gather_matmul", a.dtype, a.shape, wire, source.identity, blocks)
    arguments = (
        *(source.tensor, out if scales is None else out.view(torch.uint8), scales, progress, *a.shape),
        *(space.state, source.offsets, tag, plan.tiles, plan.round_length),
    )
    transport.launch(Launch(portable_fetch_rows, plan.programs, arguments, (method,), plans.WARPS, stages=1))
