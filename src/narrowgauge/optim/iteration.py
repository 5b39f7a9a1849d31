"""The Newton-Schulz iteration on a dense stack of wide matrices."""

import itertools
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.replay import replayable
from narrowgauge.gemm.symmetric import Sum, general_product, symmetric_product
from narrowgauge.optim.coefficients import Triple
from narrowgauge.optim.kernels import kernels
from narrowgauge.optim.plans import Plan

# The Gram iteration needs float16's precision. X is held times this, and its Gram matrix times the square,
# which keeps their small elements out of the subnormals.
_GRAM_SCALE = 16.0


def result_scale(plan: Plan) -> float:
    """What the result of `iterate` must be multiplied by."""
    return 1 / _GRAM_SCALE if plan.runs else 1.0


def iterate(
    staged: Tensor, squares: Tensor, plan: Plan, *, in_place: bool, out: Tensor | None = None
) -> Tensor:
    """Normalize `staged` by the sums of squares that came with it, and iterate.

    If the result is `out`, a dense stack that is offered for it, then it needs no scale.
    """
    with torch.autocast(staged.device.type, enabled=False):
        if not plan.runs:
            return (_replayed_steps if plan.replayed else _take_steps)(staged, squares, plan, in_place)[0]
        x, steps = _normalize(staged, squares, plan, in_place), iter(plan.steps)
        run = _replayed_run if plan.replayed else _run_on_gram_matrix
        for index, length in enumerate(plan.runs, start=1):
            (factor,) = run(x, tuple(itertools.islice(steps, length)), plan.backend)
            if index == len(plan.runs) and out is not None and plan.backend == "hopper":
                update = Sum(factor.mT, x.mT, alpha=result_scale(plan), backwards=True)
                return general_product(update, plan.backend, out)
            x = factor @ x
            del factor
        return x


def _normalize(staged: Tensor, squares: Tensor, plan: Plan, in_place: bool) -> Tensor:
    x = staged if in_place else staged.new_empty(staged.shape)
    x = x.view(torch.float16) if plan.runs else x
    kernels(plan.backend).normalize(staged, squares, 1 / result_scale(plan), x)
    return x


def _take_steps(staged: Tensor, squares: Tensor, plan: Plan, in_place: bool) -> list[Tensor]:
    x = _normalize(staged, squares, plan, in_place)
    for step in plan.steps:
        x = finish_step(x, gram_matrix(x, plan), step, plan)
    return [x]


def gram_matrix(x: Tensor, plan: Plan) -> Tensor:
    return symmetric_product(Sum(x, x, backwards=True), plan.backend) if plan.symmetric else x @ x.mT


def finish_step(x: Tensor, gram: Tensor, step: Triple, plan: Plan) -> Tensor:
    a, b, c = step
    if plan.symmetric:
        factor = symmetric_product(Sum(gram, gram, gram, c, b), plan.backend) if c else gram
    else:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else gram
    alpha = 1.0 if c else b
    if plan.own_update:
        # The factor is its own transpose, and the kernels want both operands the same way round.
        return general_product(Sum(factor.mT, x.mT, x, alpha, a), plan.backend)
    return torch.baddbmm(x, factor, x, beta=a, alpha=alpha)


def _run_on_gram_matrix(x: Tensor, steps: tuple[Triple, ...], backend: str) -> list[Tensor]:
    """The one matrix that these steps multiply x by.

    It and all that leads to it are polynomials in the Gram matrix, so their products are symmetric.
    """
    directions = itertools.cycle((True, False))

    def product(*terms: Any, is_result: bool = False) -> Tensor:
        chained = Sum(*terms)._replace(reads_lower=terms[0] is not x, writes_lower=not is_result)
        return symmetric_product(chained._replace(backwards=next(directions)), backend)

    gram, total = product(x, x), None
    for index, (a, b, c) in enumerate(steps, start=1):
        is_last = index == len(steps)
        scalars = (c / _GRAM_SCALE**4, b / _GRAM_SCALE**2, a)
        factor = product(gram, gram, gram, *scalars, is_result=is_last and total is None)
        total = factor if total is None else product(total, factor, is_result=is_last)
        if not is_last:
            gram = product(gram, factor)
            gram = product(gram, factor)
    return [total]  # type: ignore[list-item]


_replayed_steps, _replayed_run = replayable(_take_steps), replayable(_run_on_gram_matrix)
