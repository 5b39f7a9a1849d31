"""An all-gather whose tiles are updated by Adam as they are staged."""

import math

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.kernels import channels, tiles
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Chunks
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import ceil_div
from narrowgauge.fused import staging
from narrowgauge.optim.adamw import Hyperparameters


@triton.jit
def _update(operands: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The new shard as it is stored, so that peers get what its owner would cast."""
    whole, old, new, factors = operands
    beta1, one_minus_beta1, beta2, one_minus_beta2, correction2, eps, decay, step_size = factors
    loaded = [tiles.load_once(tiles.rebase(whole, pointer), 0, tile, CONFIG) for pointer in old]
    shard, grad, exp_avg, exp_avg_sq = [values.to(tl.float32) for values in loaded]
    exp_avg = beta1 * exp_avg + one_minus_beta1 * grad
    exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad * grad
    shard = decay * shard - step_size * exp_avg / (tl.sqrt(exp_avg_sq * correction2) + eps)
    tiles.store(tiles.rebase(whole, new[0]), 0, tile, shard, CONFIG)
    tiles.store(tiles.rebase(whole, new[1]), 0, tile, exp_avg, CONFIG)
    tiles.store(tiles.rebase(whole, new[2]), 0, tile, exp_avg_sq, CONFIG)
    return shard.to(new[0].dtype.element_ty).to(tl.float32)


@triton.jit
def _correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """In float32, 1 - 0.999**step would keep only four digits."""
    return (1 / (1 - tl.exp(tl.cast(step, tl.float64) * log_beta))).to(tl.float32)


@triton.jit(do_not_specialize=["tag", "tile_count", "round_length"])
def portable_adam_gather(
    shard: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    out: tl.tensor,
    new_shard: tl.tensor,
    new_exp_avg: tl.tensor,
    new_exp_avg_sq: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    one_minus_beta1: tl.tensor,
    log_beta1: tl.tensor,
    beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
    STEP_IS_TENSOR: tl.constexpr,
    LR_IS_TENSOR: tl.constexpr,
) -> None:
    """The host computes `1 - beta`, so that it is rounded only once."""
    number = tl.load(step) if STEP_IS_TENSOR else step
    rate = tl.load(lr).to(tl.float32) if LR_IS_TENSOR else lr
    step_size, correction2 = _correction(log_beta1, number) * rate, _correction(log_beta2, number)
    factors = (
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        correction2,
        eps,
        1 - rate * weight_decay,
        step_size,
    )
    new = (new_shard, new_exp_avg, new_exp_avg_sq)
    target = Chunks(out, count, count, 0, (), CONFIG.block_cols)
    operands = (target, (shard, grad, exp_avg, exp_avg_sq), new, factors)
    channel, schedule = channels.begin(state, tag), Rounds(tile_count, round_length)
    channel = staging.compute_and_gather(channel, operands, _update, schedule, target, CONFIG)
    if not channels.end(channel):
        tiles.poison(out, tl.cast(count, tl.int64) * CONFIG.ranks, tl.arange(0, 8192))
        for index in tl.static_range(len(new)):
            tiles.poison(new[index], count, tl.arange(0, 8192))


def adam_all_gather(
    transport: Symmetric,
    state: tuple[Tensor, ...],
    hyperparameters: Hyperparameters,
    results: tuple[Tensor, ...],
) -> None:
    step, lr, *betas, eps, weight_decay = hyperparameters
    out, count = results[0], state[0].numel()
    config = staging.choose_config(transport.workspace.ranks, out.itemsize, count % 16 == 0)
    arguments = (
        *(transport.prepare(tensor).tensor for tensor in state),
        *(*results, count),
        *(value if isinstance(value, Tensor) else float(value) for value in (step, lr)),
        *(form for beta in betas for form in (beta, 1 - beta, math.log(beta) if beta else -math.inf)),
        *(eps, weight_decay),
    )
    tag = transport.make_tag("adam_all_gather", out.dtype, state[0].shape)
    are_tensors = isinstance(step, Tensor), isinstance(lr, Tensor)
    tile_rows = ceil_div(count, config.block_cols)
    staging.launch(transport, portable_adam_gather, arguments, tag, tile_rows, config, *are_tensors)
