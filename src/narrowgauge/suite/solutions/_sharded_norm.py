"""An RMSNorm in one kernel, whose ranks swap sums of squares. A round's rows are read again from L2."""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.calls import OWN_KERNEL
from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.symmetric import heuristics
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import next_power_of_two
from narrowgauge.fused import staging


@triton.jit
def _sums(
    channel: Channel, AHEAD: tl.constexpr, rank: tl.tensor, index: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    staged = rounds.staged_tile(channel, AHEAD, rank, index, CONFIG).to(tl.pointer_type(tl.float32))
    return staged + tl.arange(0, CONFIG.block_rows)


@triton.jit
def _locate(
    tile: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = tl.cast(tile, tl.int64) * CONFIG.block_rows + tl.arange(0, CONFIG.block_rows)[:, None]
    return row * width + column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows", "tag", "tile_count", "round_length"])
def portable_sharded_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    eps: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    BLOCK_ROWS: tl.constexpr = CONFIG.block_rows
    channel, columns = channels.begin(state, tag), tl.arange(0, CONFIG.block_cols)[None, :]
    for first in range(tl.program_id(0) * round_length, tile_count, tl.num_programs(0) * round_length):
        end = tl.minimum(first + round_length, tile_count)
        for tile in range(first, end):
            squares = tl.zeros((BLOCK_ROWS,), tl.float32)
            for start in range(0, width, CONFIG.block_cols):
                offs, mask = _locate(tile, start + columns, rows, width, CONFIG)
                values = tl.load(x + offs, mask, other=0).to(tl.float32)
                squares += tl.sum(values * values, 1)
            tl.store(_sums(channel, 1, channel.rank, tile - first, CONFIG), squares)
        channel = channels.barrier(channel)
        for tile in range(first, end):
            acc = tl.zeros((BLOCK_ROWS,), tl.float32)
            for rank in tl.static_range(len(CONFIG.each_rank)):
                acc += tl.load(_sums(channel, 0, rank, tile - first, CONFIG))
            inverse = tl.rsqrt(acc / width / CONFIG.ranks + eps)[:, None]
            for start in range(0, width, CONFIG.block_cols):
                offs, mask = _locate(tile, start + columns, rows, width, CONFIG)
                unit = tl.load(x + offs, mask, eviction_policy="evict_first").to(tl.float32) * inverse
                factor = tl.load(weight + start + columns, start + columns < width)
                normed = unit.to(x.dtype.element_ty).to(tl.float32) * factor
                tl.store(out + offs, normed.to(out.dtype.element_ty), mask, eviction_policy="evict_first")
    rounds.close(channel, out, rows * width)


@traffic.counted(lambda transport, x, *_: 4 * (x.numel() // x.shape[-1]) * (transport.ranks - 1))
def normalize(transport: Symmetric, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    rows, block_cols = x.numel() // width, min(max(next_power_of_two(width), 16), 4096)
    # A tile is one rank's alone. Staged, it is as large as its rows, which keeps a round within L2.
    alone = heuristics.choose_config(1, x.itemsize, is_aligned=width % 16 == 0, width=block_cols)
    config = dataclasses.replace(alone, ranks=transport.workspace.ranks)
    arguments = (x.contiguous(), weight.contiguous(), out, rows, width, float(eps))
    tag = transport.make_tag(OWN_KERNEL, x.dtype, "sharded norm", x.shape)
    staging.launch(transport, portable_sharded_norm, arguments, tag, rows, config)
    return out
