"""Each covariance is read twice and written once. The outer products exist only in registers."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge import comm
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.launch import Launch, launch
from narrowgauge.suite.problems.p63_deepmd_kalman_filter_optimizer import reference

_GAIN_TILE, _UPDATE_TILE = (4, 1024), (16, 256)


@triton.jit
def kalman_gains(
    P: tl.tensor,
    H: tl.tensor,
    gains: tl.tensor,
    terms: tl.tensor,
    size: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`terms` add up to H.T @ P @ H."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    products = tl.zeros([HEIGHT, WIDTH], P.dtype.element_ty)
    for first in range(0, size, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        block = tl.load(P + row[:, None] * size + column, (row[:, None] < size) & (column < size), other=0)
        products += block * tl.load(H + column, column < size, other=0)
    gain = tl.sum(products, 1)
    tl.store(gains + row, gain, row < size)
    tl.store(terms + row, gain * tl.load(H + row, row < size), row < size)


@triton.jit
def kalman_update(
    P: tl.tensor,
    gains: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    growth: tl.tensor,
    size: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across = tl.cdiv(size, WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < size) & (column < size)
    change = tl.load(gains + row, row < size) / tl.load(total) * tl.load(gains + column, column < size)
    tl.store(out + row * size + column, (tl.load(P + row * size + column, inside) - change) * growth, inside)


def solution(
    H: Sequence[Tensor],
    error: Tensor,
    weights: Sequence[Tensor],
    P: Sequence[Tensor],
    kalman_lambda: float,
    kalman_nue: float = 0.9987,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    if choose_backend(error.device) == "reference":
        return reference(H, error, weights, P, kalman_lambda, kalman_nue)
    sizes, ranks, P = [len(block) for block in P], dist.get_world_size(), [block.contiguous() for block in P]
    gains, terms = (error.new_empty(sum(sizes), 1) for _ in range(2))
    for arguments in zip(
        P, map(Tensor.contiguous, H), gains.split(sizes), terms.split(sizes), sizes, strict=True
    ):
        launch(
            error.device, Launch(kalman_gains, ceil_div(arguments[-1], _GAIN_TILE[0]), arguments, _GAIN_TILE)
        )
    total = terms.sum() + kalman_lambda * len(sizes)
    total = comm.all_reduce(total) if ranks > 1 else total

    new_P = [torch.empty_like(block) for block in P]
    for block, gain, out, size in zip(P, gains.split(sizes), new_P, sizes, strict=True):
        programs = ceil_div(size, _UPDATE_TILE[0]) * ceil_div(size, _UPDATE_TILE[1])
        operands = (block, gain, total, out, 1 / kalman_lambda, size)
        launch(error.device, Launch(kalman_update, programs, operands, _UPDATE_TILE))
    new_weights = torch.cat(list(weights)).addcmul_(gains, error / total)
    everyone = comm.all_gather(new_weights) if ranks > 1 else new_weights
    next_lambda = error.new_full((), kalman_nue * kalman_lambda + 1 - kalman_nue)
    return list(everyone.split(sizes * ranks)), new_P, next_lambda
