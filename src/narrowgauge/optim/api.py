"""`ng.optim.newton_schulz`: its checks and its custom op."""

import math

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend, fastest_backend
from narrowgauge.core.errors import FLOAT_DTYPES, check_tensor
from narrowgauge.core.replay import replayable
from narrowgauge.core.tracing import is_observed
from narrowgauge.optim.batching import Options, Stack, orthogonalize
from narrowgauge.optim.coefficients import Coefficients, for_each_step

DTYPES = (*FLOAT_DTYPES, torch.float64)


def newton_schulz(
    x: Tensor, *, steps: int = 5, coefficients: Coefficients = "simple", use_syrk: bool | None = None
) -> Tensor:
    """Move each matrix's singular values towards 1, and keep its singular vectors.

    The result has x's shape and dtype, but bfloat16's precision, and carries no gradient. It does not depend
    on x's scale, except that zero stays zero.

    Args:
        x: (..., M, N), with any strides.
        steps: From 0 to 99.
        coefficients: "simple", "quintic", "polar_express", "cans", "aol", "deepseekv4" or "cubic5"; or your
            own (a, b, c); or a sequence of those triples, which cycles.
        use_syrk: True for our symmetric kernels, False for torch's matmuls, and None to choose by shape.
    """
    check_tensor("x", x, DTYPES)
    if x.dim() < 2:
        raise ValueError(f"x must have shape (..., M, N); got {tuple(x.shape)}")
    check_use_syrk(use_syrk, x.device)
    flat = [value for triple in for_each_step(coefficients, steps) for value in triple]
    stack = x.detach().reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    (out,) = (_op if is_observed(x) else _replayed)(stack, flat, choose_backend(x.device), use_syrk)
    return out.view(x.shape)


def check_use_syrk(use_syrk: bool | None, device: torch.device) -> None:
    if use_syrk is not None and not isinstance(use_syrk, bool):
        raise TypeError(f"use_syrk must be True, False or None; got {use_syrk!r}")
    if use_syrk and choose_backend(device) == "reference":
        fastest, reason = fastest_backend(device)
        why = reason if fastest == "reference" else "the reference back end is forced"
        raise ValueError(f"use_syrk=True needs our kernels, but {why}; leave use_syrk out")


def _newton_schulz(x: Tensor, coefficients: list[float], backend: str, use_syrk: bool | None) -> list[Tensor]:
    steps = tuple(zip(coefficients[0::3], coefficients[1::3], coefficients[2::3], strict=True))
    out = x.new_empty(x.shape)
    orthogonalize([Stack(x, None, out)], Options(steps, backend, use_syrk))
    return [out]


_replayed = replayable(_newton_schulz)
_op = torch.library.custom_op("narrowgauge::newton_schulz", _newton_schulz, mutates_args=())
_op.register_fake(lambda x, *_: [x.new_empty(x.shape)])
