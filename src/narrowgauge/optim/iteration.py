"""The Newton-Schulz iteration on a dense stack of wide matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.gemm.symmetric import Sum, symmetric_product
from narrowgauge.optim.coefficients import Triple
from narrowgauge.optim.kernels import kernels
from narrowgauge.optim.plans import Plan

# The Gram iteration needs float16's precision. X is held times this, and its Gram matrix times the square,
# which keeps their small elements out of the subnormals.
_GRAM_SCALE = 16.0


def result_scale(plan: Plan) -> float:
    """What the result of `iterate` must be multiplied by."""
    return 1 / _GRAM_SCALE if plan.runs else 1.0


def iterate(staged: Tensor, squares: Tensor, plan: Plan) -> list[Tensor]:
    """Normalize `staged` in place, by the sums of squares that came with it, and iterate."""
    x = staged.view(torch.float16) if plan.runs else staged
    kernels(plan.backend).normalize(staged, squares, 1 / result_scale(plan), x)
    with torch.autocast(x.device.type, enabled=False):
        steps = iter(plan.steps)
        for length in plan.runs:
            x = _run_on_gram_matrix(x, [next(steps) for _ in range(length)], plan.backend) @ x
        for step in steps:
            x = _step(x, step, plan)
    return [x]


def _step(x: Tensor, step: Triple, plan: Plan) -> Tensor:
    a, b, c = step
    if plan.symmetric:
        gram = symmetric_product(Sum(x, x), plan.backend)
        factor = symmetric_product(Sum(gram, gram, gram, c, b), plan.backend) if c else gram
    else:
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else gram
    alpha = 1.0 if c else b
    if plan.small:
        from narrowgauge.gemm.symmetric.portable import general_product

        return general_product(Sum(factor, x.mT, x, alpha, a))
    return torch.baddbmm(x, factor, x, beta=a, alpha=alpha)


def _run_on_gram_matrix(x: Tensor, steps: Sequence[Triple], backend: str) -> Tensor:
    """The one matrix that these steps multiply x by.

    It and all that leads to it are polynomials in the Gram matrix, so their products are symmetric.
    """
    gram, total = symmetric_product(Sum(x, x), backend), None
    for index, (a, b, c) in enumerate(steps, start=1):
        factor = symmetric_product(Sum(gram, gram, gram, c / _GRAM_SCALE**4, b / _GRAM_SCALE**2, a), backend)
        total = factor if total is None else symmetric_product(Sum(total, factor), backend)
        if index < len(steps):
            gram = symmetric_product(Sum(gram, factor), backend)
            gram = symmetric_product(Sum(gram, factor), backend)
    return total  # type: ignore[return-value]
