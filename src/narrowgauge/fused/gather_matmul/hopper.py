"""On Hopper, the usual GEMMs with two more warps, which gather a's rows while the first tiles are summed."""

from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgauge.comm.symmetric.transport import Symmetric, as_flat
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.launch import Launch, launch
from narrowgauge.core.panels import Panels, as_panels
from narrowgauge.fused import plans
from narrowgauge.fused.gather_matmul.courier import Gather, await_rows, fetch, spoil_if_faulty
from narrowgauge.gemm.hopper import bf16 as bf16_gemm
from narrowgauge.gemm.hopper import fp8 as fp8_gemm
from narrowgauge.gemm.hopper import launchers
from narrowgauge.gemm.hopper.descriptors import empty_addressable, is_addressable, ragged
from narrowgauge.gemm.hopper.epilogue import make_staging
from narrowgauge.gemm.hopper.ring import LAUNCH_REGISTERS, LOADER_REGISTERS, MULTIPLIER_REGISTERS, TILE_WIDTH
from narrowgauge.gemm.schedule import Problem, Share
from narrowgauge.gemm.tiles import hopper_tiles

_NO, _TOP, _BOTTOM, _ONE_STRIP = map(gl.constexpr, (False, 0, 1, 1))


@gluon.jit(
    do_not_specialize=["depth", "shards", "rows", "columns", "end_tile", "out_count", "fetchers", "tag"]
)
def hopper_gather_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    depth: gl.tensor,
    shards: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    end_tile: gl.tensor,
    out_start: gl.tensor,
    out_count: gl.int64,
    shard: gl.tensor,
    whole: gl.tensor,
    counters: gl.tensor,
    row_length: gl.tensor,
    fetchers: gl.tensor,
    share: gl.tensor,
    state: gl.tensor,
    offsets: gl.tensor,
    tag: gl.int64,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
) -> None:
    """In FP8 if there are scales. No tile can start before the first round, so all registers go to that."""
    GATE: gl.constexpr = await_rows
    gather = Gather(shard, whole, counters, rows, row_length, fetchers, share, state, offsets, tag)
    fetch(gather, True, 8192)
    problem, tiles = Problem(None, shards, rows, columns), Share(0, end_tile)
    if a_scale is None:
        ring, staging = bf16_gemm.make_ring(a, b, STAGES), make_staging(out)
        work, top, bottom = (ring, problem, tiles, depth), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (bf16_gemm.multiply_tiles, (out, top, None, None, None, work, BAND, _NO, _TOP)),
                (bf16_gemm.multiply_tiles, (out, bottom, None, None, None, work, BAND, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(4096))),
                (bf16_gemm.load_tiles, (a, b, work, gather, GATE, BAND, _NO, _ONE_STRIP)),
            ],
            [4, 2, 1],
            [184, 136, 136],
        )
    else:
        ring, staging = fp8_gemm.make_ring(a, b, STAGES), make_staging(out)
        job, top, bottom = (ring, problem, tiles), staging.index(0), staging.index(1)
        gl.warp_specialize(
            [
                (fp8_gemm.multiply_tiles, (out, top, None, job, _NO, _TOP)),
                (fp8_gemm.multiply_tiles, (out, bottom, None, job, _NO, _BOTTOM)),
                (fetch, (gather, _NO, gl.constexpr(1024))),
                (fp8_gemm.load_tiles, (a, b, a_scale, b_scale, job, gather, GATE, BAND, _NO)),
            ],
            [4, 2, 1],
            [MULTIPLIER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
        )
    spoil_if_faulty(gather, out_start, out_count)


def multiply(
    transport: Symmetric, a: Tensor, b: Tensor | Panels, scales: Tensor | None, out: Tensor, about: Hashable
) -> None:
    """For FP8, `scales` are those of all ranks' rows. Launches after the first take the plain kernel."""
    space, source, (rows, depth), columns = transport.workspace, transport.prepare(a), a.shape, out.shape[1]
    whole, row_length = a.new_empty((len(out), depth)), depth * a.itemsize // 4
    target = out if is_addressable(out) else empty_addressable(out)
    if isinstance(b, Panels) and scales is not None:
        operands = launchers.fp8_operands(as_panels(whole[None], scales[None], 1), b)
        plain, factors, scale_pair = fp8_gemm.hopper_fp8_gemm, (scales, b.scale), (scales, b.scale)
    else:
        operands = launchers.bf16_operands(whole, b)  # type: ignore[arg-type]
        plain, factors, scale_pair = bf16_gemm.hopper_bf16_gemm, (depth, None, None), (None, None)  # type: ignore[assignment]
    band, fetchers = plans.band(space.blocks), plans.count_fetchers(space.blocks)
    share = plans.courier_share(row_length, space.ranks, space.blocks)
    counters = a.new_zeros(ceil_div(rows * row_length, share * fetchers), dtype=torch.int32)
    tiles = space.ranks * ceil_div(rows, BLOCK) * ceil_div(columns, TILE_WIDTH.value)
    (_, end), *later = plans.launches(tiles, space.blocks, row_length * 4)
    arguments = (
        *(*operands, _boxes(target), *scale_pair, depth, space.ranks, rows, columns, end),
        *(
            target,
            len(target) * target.stride(0),
            as_flat(source.tensor, torch.int32),
            as_flat(whole, torch.int32),
        ),
        *(counters, row_length, fetchers, share, space.state, source.offsets),
        transport.make_tag("all_gather_matmul", a.dtype, about, source.identity),
    )
    constants = (hopper_tiles(out.itemsize).stages, band)
    transport.launch(
        Launch(hopper_gather_gemm, space.blocks, arguments, constants, registers=LAUNCH_REGISTERS)
    )
    for tile_range in later:
        multiply_shards(plain, operands, factors, target, space.ranks, space.blocks, tile_range)
    if target is not out:
        out.copy_(target)


def multiply_shards(
    kernel: triton.KernelInterface,
    operands: tuple[Any, Any],
    factors: tuple[Any, ...],
    out: Tensor,
    shards: int,
    blocks: int,
    tile_range: tuple[int, int],
) -> None:
    """`factors` are the plain kernel's arguments between its output and its bias."""
    arguments = (
        *operands,
        _boxes(out),
        *factors,
        None,
        None,
        shards,
        len(out) // shards,
        out.shape[1],
        *tile_range,
    )
    constants = (hopper_tiles(out.itemsize).stages, plans.band(blocks), False)
    launch(out.device, Launch(kernel, blocks, arguments, constants, registers=LAUNCH_REGISTERS))


def _boxes(out: Tensor) -> Any:
    return ragged(out, out.shape[1], out.stride(0), 64, 128)
