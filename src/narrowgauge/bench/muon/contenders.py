"""What is timed, and its float64 result. In each race, the first contender is the baseline."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.gemm.syrk.api import syrk
from narrowgauge.optim import newton_schulz
from narrowgauge.optim.coefficients import SIMPLE
from narrowgauge.runtime.compat.eager import torch_newton_schulz

_STEPS = 5
# Emerging-Optimizers tunes its SYRK for a minute or more on every shape, so it gets only this one.
_TUNED_SHAPE = (4096, 4096)


class Race(NamedTuple):
    name: str
    exact: Callable[[], Tensor]
    calls: dict[str, Callable[[], Tensor]]


def product(x: Tensor) -> Race:
    return Race(
        "syrk", lambda: x.double() @ x.double().mT, {"torch": lambda: x @ x.mT, "ours": lambda: syrk(x)}
    )


def iteration(x: Tensor, with_peer: bool) -> Race:
    # torch normalizes bfloat16 in place, and refuses stacks, for which the same calls are batched.
    own_copy = x.clone()
    calls: dict[str, Callable[[], Tensor]] = {
        "torch": lambda: (
            torch_newton_schulz()(own_copy, SIMPLE, _STEPS, 1e-7) if x.dim() == 2 else _iterate(x)
        ),
        "ours": lambda: newton_schulz(x),
    }
    if with_peer:
        calls["Emerging-Optimizers"] = functools.partial(_emerging, x.float(), False)
        if x.shape == _TUNED_SHAPE:
            calls["Emerging-Optimizers, SYRK"] = functools.partial(_emerging, x.float(), True)
    return Race("newton_schulz", lambda: _iterate(x.double()), calls)


def _iterate(x: Tensor) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return _iterate(x.mT).mT
    (a, b, c), add_product = SIMPLE, torch.baddbmm if x.dim() == 3 else torch.addmm
    x = x / torch.linalg.matrix_norm(x, keepdim=True)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _emerging(x: Tensor, use_syrk: bool) -> Tensor:
    """It takes and returns float32, and this precision makes it iterate in bfloat16."""
    from emerging_optimizers.orthogonalized_optimizers import muon_utils

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        return muon_utils.newton_schulz(x, _STEPS, "simple", use_syrk=use_syrk)
    finally:
        torch.set_float32_matmul_precision(before)
