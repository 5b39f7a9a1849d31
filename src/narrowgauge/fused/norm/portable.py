"""A reduction on tiles of whole rows, with the bias, the residual and the RMSNorm as its epilogue."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.calls import Call
from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.rounds import Rounds, Source
from narrowgauge.comm.kernels.tiles import Chunks
from narrowgauge.comm.symmetric import heuristics
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import next_power_of_two


@triton.jit
def _epilogue(
    target: tl.tuple, chunk: tl.tensor, tile: tl.tensor, acc: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """The sum is rounded first, as two-shot must, so the bits do not depend on the algorithm."""
    rows, normed, summed, weight, bias, residual, eps = target
    column = tl.arange(0, CONFIG.block_cols)[None, :]
    acc = acc.to(rows.pointer.dtype.element_ty).to(tl.float32)
    if bias is not None:
        acc += tl.load(bias + column, column < rows.width, other=0.0)
    if residual is not None:
        acc += tiles.load(tiles.rebase(rows, residual), chunk, tile, CONFIG)
    acc = acc.to(summed.dtype.element_ty).to(tl.float32)
    tiles.store(tiles.rebase(rows, summed), chunk, tile, acc, CONFIG)
    if weight is not None:
        acc *= tl.rsqrt(tl.sum(acc * acc, 1, keep_dims=True) / rows.width + eps)
        acc *= tl.load(weight + column, column < rows.width, other=0.0)
        tiles.store(tiles.rebase(rows, normed), chunk, tile, acc, CONFIG)


@triton.jit(do_not_specialize=["rows", "tag", "tile_count", "round_length"])
def portable_reduce_norm(
    x: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    eps: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The results have `rows` rows."""
    if CONFIG.two_shot:
        chunks = rounds.two_shot_chunks(x, rows * width, width, tile_count, CONFIG)
    else:
        chunks = Chunks(x, rows * width, rows * width, 0, (), width)
    target = (chunks, normed, summed, weight, bias, residual, eps)
    channel, source = channels.begin(state, tag), Source(chunks, offsets, None)
    channel = rounds.reduce(channel, source, Rounds(tile_count, round_length), target, _epilogue, CONFIG)
    if not channels.end(channel):
        tiles.poison(summed, rows * width, tl.arange(0, 8192))
        if weight is not None:
            tiles.poison(normed, rows * width, tl.arange(0, 8192))


@traffic.counted(lambda transport, x, *others: traffic.of_dense(transport, x, others[4]))
def reduce_norm(
    transport: Symmetric,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    call: Call,
    normed: Tensor,
    summed: Tensor,
) -> None:
    ranks, source = transport.workspace.ranks, transport.prepare(x)
    rows, width = math.prod(summed.shape[:-1]), x.shape[-1]
    scatters = call.scatter_dim is not None
    config = heuristics.choose_config(
        ranks,
        x.itemsize,
        scatters=scatters,
        op=call.op,
        two_shot=not scatters and heuristics.is_two_shot(ranks, x.nbytes, None),
        is_aligned=width % 16 == 0,
        width=next_power_of_two(width),
    )
    others = (None if tensor is None else tensor.contiguous() for tensor in (weight, bias, residual))
    arguments = (source.tensor, None if weight is None else normed, summed, *others, eps, rows, width)
    name = "all_reduce_bias" if weight is None else f"{call.name}_rms_norm"
    tag = transport.make_tag(name, x.dtype, x.shape, call.op, source.identity)
    transport.launch_rounds(portable_reduce_norm, arguments, source, tag, rows, config)
