"""SYRK, and other GEMMs whose result is known to be symmetric, so that only one triangle is computed."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation


class SyrkArgs(NamedTuple):
    """`alpha * a @ b.mT + beta * c + diagonal * I`, for stacks of bfloat16 or float16 matrices."""

    a: Tensor
    b: Tensor
    c: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    diagonal: float = 0.0
    # A hint to start with the last matrix: what the kernel before wrote last is still in L2.
    backwards: bool = False
    # A chain of short GEMMs is memory-bound. So a result that only feeds GEMMs of the same shape may leave
    # most blocks above the diagonal unwritten, and store the rest in a layout of its own. Its readers must
    # then set `reads_lower`, which applies to a, b and c.
    writes_lower: bool = False
    reads_lower: bool = False
    counter: Tensor | None = None  # from `new_counter`, if one is to serve a chain of GEMMs

    def empty_result(self) -> Tensor:
        return self.a.new_empty((*self.a.shape[:2], self.b.shape[1]))

    def factors(self) -> tuple[float, float, float]:
        """As floats, since an int would compile another kernel."""
        return float(self.alpha), float(self.beta), float(self.diagonal)


def new_counter(like: Tensor) -> Tensor:
    """Hopper's kernel hands out its tiles by it, and leaves it at zero."""
    return like.new_zeros(1, dtype=torch.int32)


def triangular_gemm(args: SyrkArgs, backend: str) -> Tensor:
    """Accumulated in float32, rounded once, and exactly symmetric. Either triangle may be computed."""
    out = args.empty_result()
    implementation(__name__, backend if args.a.numel() else "reference").triangular(args, out)
    return out


def full_gemm(args: SyrkArgs, backend: str, out: Tensor | None = None) -> Tensor:
    """The same kernels on every tile. Unlike cuBLAS's, they read `c` in place and can be replayed."""
    out = args.empty_result() if out is None else out
    implementation(__name__, backend).full(args, out)
    return out
