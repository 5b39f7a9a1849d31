"""An all-gather whose tiles are updated by Adam on their way to the slots."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Pieces
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import ceil_div
from narrowgauge.fused import staging
from narrowgauge.optim.adam.settings import Settings


@triton.jit
def _update(operands: tl.tuple, tile: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """The new shard as it is stored, so that peers get what its owner would cast."""
    whole, old, new, factors = operands
    beta1, rest1, beta2, rest2, correction2, eps, kept, step_size = factors
    loaded = [tiles.load_once(tiles.alike(whole, pointer), 0, tile, METHOD) for pointer in old]
    shard, grad, first, second = [values.to(tl.float32) for values in loaded]
    first = beta1 * first + rest1 * grad
    second = beta2 * second + rest2 * grad * grad
    shard = kept * shard - step_size * first / (tl.sqrt(second * correction2) + eps)
    tiles.store(tiles.alike(whole, new[0]), 0, tile, shard, METHOD)
    tiles.store(tiles.alike(whole, new[1]), 0, tile, first, METHOD)
    tiles.store(tiles.alike(whole, new[2]), 0, tile, second, METHOD)
    return shard.to(new[0].dtype.element_ty).to(tl.float32)


@triton.jit
def _correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """In float32, one less a power of 0.999 would keep only four digits."""
    return (1 / (1 - tl.exp(tl.cast(step, tl.float64) * log_beta))).to(tl.float32)


@triton.jit(do_not_specialize=["tag", "tile_count", "round_length"])
def portable_adam_gather(
    shard: tl.tensor,
    grad: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    new_shard: tl.tensor,
    new_first: tl.tensor,
    new_second: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    log_beta1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    METHOD: tl.constexpr,
    STEP_IS_HELD: tl.constexpr,
    LR_IS_HELD: tl.constexpr,
) -> None:
    """A `rest` is one less its beta, which the host rounds only once."""
    number = tl.load(step) if STEP_IS_HELD else step
    rate = tl.load(lr).to(tl.float32) if LR_IS_HELD else lr
    step_size, correction2 = _correction(log_beta1, number) * rate, _correction(log_beta2, number)
    factors = (beta1, rest1, beta2, rest2, correction2, eps, 1 - rate * weight_decay, step_size)
    new, target = (new_shard, new_first, new_second), Pieces(out, count, count, 0, (), METHOD.width)
    operands = (target, (shard, grad, first, second), new, factors)
    channel, plan = channels.begin(state, tag), Rounds(tile_count, round_length)
    channel = staging.make_and_gather(channel, operands, _update, plan, target, METHOD)
    if not channels.end(channel):
        tiles.poison(out, tl.cast(count, tl.int64) * METHOD.ranks, tl.arange(0, 8192))
        for index in tl.static_range(len(new)):
            tiles.poison(new[index], count, tl.arange(0, 8192))


def adam_all_gather(
    transport: Symmetric, state: tuple[Tensor, ...], settings: Settings, results: tuple[Tensor, ...]
) -> None:
    step, lr, *betas, eps, weight_decay = settings
    out, count = results[0], state[0].numel()
    method = staging.choose_method(transport.workspace.ranks, out.itemsize, count % 16 == 0)
    arguments = (
        *(transport.prepare(tensor).tensor for tensor in state),
        *(*results, count),
        *(value if isinstance(value, Tensor) else float(value) for value in (step, lr)),
        *(form for beta in betas for form in (beta, 1 - beta, math.log(beta) if beta else -math.inf)),
        *(eps, weight_decay),
    )
    tag = transport.make_tag("adam_all_gather", out.dtype, state[0].shape)
    are_held = isinstance(step, Tensor), isinstance(lr, Tensor)
    lines = ceil_div(count, method.width)
    staging.launch(transport, portable_adam_gather, arguments, tag, lines, method, *are_held)
