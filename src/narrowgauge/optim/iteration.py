"""The Newton-Schulz iteration on a dense stack of wide matrices."""

import itertools
from typing import Any

import torch
from torch import Tensor

from narrowgauge.gemm.syrk import SyrkArgs, full_gemm, new_counter, triangular_gemm
from narrowgauge.optim.coefficients import Triple
from narrowgauge.optim.heuristics import IterationConfig
from narrowgauge.optim.kernels import kernels
from narrowgauge.runtime.plans import planned

# The Gram iteration needs float16's precision. X is held times this, and its Gram matrix times the square,
# which keeps their small elements out of the subnormals.
_GRAM_SCALE = 16.0


def result_scale(config: IterationConfig) -> float:
    """What the result of `iterate` must be multiplied by."""
    return 1 / _GRAM_SCALE if config.runs else 1.0


def iterate(
    staged: Tensor, sum_squares: Tensor, config: IterationConfig, *, in_place: bool, out: Tensor | None = None
) -> Tensor:
    """Normalize `staged` by the sums of squares that came with it, and iterate.

    If the result is `out`, a dense stack that is offered for it, then it needs no scale.
    """
    with torch.autocast(staged.device.type, enabled=False):
        return _iterate(staged, sum_squares, config, in_place, out)


@planned
def _iterate(
    staged: Tensor, sum_squares: Tensor, config: IterationConfig, in_place: bool, out: Tensor | None
) -> Tensor:
    x, steps = _normalize(staged, sum_squares, config, in_place), iter(config.steps)
    if not config.runs:
        for step in steps:
            x = finish_step(x, gram_matrix(x, config), step, config)
    for index, length in enumerate(config.runs, start=1):
        factor = _run_on_gram_matrix(x, tuple(itertools.islice(steps, length)), config.backend)
        if index == len(config.runs) and out is not None and config.backend == "hopper":
            update = SyrkArgs(factor.mT, x.mT, alpha=result_scale(config), backwards=True)
            return full_gemm(update, config.backend, out)
        x = factor @ x
        del factor
    return x


def _normalize(staged: Tensor, sum_squares: Tensor, config: IterationConfig, in_place: bool) -> Tensor:
    x = staged if in_place else staged.new_empty(staged.shape)
    x = x.view(torch.float16) if config.runs else x
    kernels(config.backend).normalize(staged, sum_squares, 1 / result_scale(config), x)
    return x


def gram_matrix(x: Tensor, config: IterationConfig) -> Tensor:
    return triangular_gemm(SyrkArgs(x, x, backwards=True), config.backend) if config.use_syrk else x @ x.mT


def finish_step(x: Tensor, gram: Tensor, step: Triple, config: IterationConfig) -> Tensor:
    a, b, c = step
    if config.use_syrk:
        factor = triangular_gemm(SyrkArgs(gram, gram, gram, c, b), config.backend) if c else gram
    else:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else gram
    alpha = 1.0 if c else b
    if config.custom_update:
        # The factor is its own transpose, and the kernels want both operands in one major order.
        return full_gemm(SyrkArgs(factor.mT, x.mT, x, alpha, a), config.backend)
    return torch.baddbmm(x, factor, x, beta=a, alpha=alpha)


def _run_on_gram_matrix(x: Tensor, steps: tuple[Triple, ...], backend: str) -> Tensor:
    """The one matrix that these steps multiply x by.

    It and all that leads to it are polynomials in the Gram matrix, so their products are symmetric.
    """
    directions, counter = itertools.cycle((True, False)), new_counter(x)

    def gemm(*operands: Any, is_result: bool = False) -> Tensor:
        chained = SyrkArgs(*operands)._replace(reads_lower=operands[0] is not x, writes_lower=not is_result)
        return triangular_gemm(chained._replace(backwards=next(directions), counter=counter), backend)

    gram, total = gemm(x, x), None
    for index, (a, b, c) in enumerate(steps, start=1):
        is_last = index == len(steps)
        scalars = (c / _GRAM_SCALE**4, b / _GRAM_SCALE**2, a)
        factor = gemm(gram, gram, gram, *scalars, is_result=is_last and total is None)
        total = factor if total is None else gemm(total, factor, is_result=is_last)
        if not is_last:
            gram = gemm(gram, factor)
            gram = gemm(gram, factor)
    return total  # type: ignore[return-value]
