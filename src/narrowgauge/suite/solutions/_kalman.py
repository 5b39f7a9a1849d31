"""The two passes over a Kalman filter's covariances. The outer products exist only in registers."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.launch import Launch, launch

_GAIN_TILE, _UPDATE_TILE = (4, 1024), (16, 256)


@triton.jit
def kalman_gains(
    P: tl.tensor,
    H: tl.tensor,
    gains: tl.tensor,
    terms: tl.tensor,
    size: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`terms` add up to H.T @ P @ H."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    products = tl.zeros([BLOCK_M, BLOCK_N], P.dtype.element_ty)
    for first in range(0, size, BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)[None, :]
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    across = tl.cdiv(size, BLOCK_N)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (row < size) & (column < size)
    change = tl.load(gains + row, row < size) / tl.load(total) * tl.load(gains + column, column < size)
    tl.store(out + row * size + column, (tl.load(P + row * size + column, inside) - change) * growth, inside)


def find_gains(P: Sequence[Tensor], H: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """All blocks' `P @ H` in one column, and the sum of their `H.T @ P @ H`. P is contiguous."""
    sizes = [len(block) for block in P]
    gains, terms = (P[0].new_empty(sum(sizes), 1) for _ in range(2))
    for block, gradient, gain, term in zip(P, H, gains.split(sizes), terms.split(sizes), strict=True):
        programs = ceil_div(len(block), _GAIN_TILE[0])
        arguments = (block, gradient.contiguous(), gain, term, len(block))
        launch(block.device, Launch(kalman_gains, programs, arguments, _GAIN_TILE))
    return gains, terms.sum()


def update_covariance(block: Tensor, gain: Tensor, total: Tensor, growth: float) -> Tensor:
    """`(block - gain @ gain.T / total) * growth`, for a contiguous block."""
    out, size = block.new_empty(block.shape), len(block)
    programs = ceil_div(size, _UPDATE_TILE[0]) * ceil_div(size, _UPDATE_TILE[1])
    arguments = (block, gain, total, out, growth, size)
    launch(block.device, Launch(kalman_update, programs, arguments, _UPDATE_TILE))
    return out
