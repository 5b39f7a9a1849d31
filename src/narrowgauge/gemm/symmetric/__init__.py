"""Products that are known to be symmetric, of which only one triangle is computed."""

from typing import NamedTuple

from torch import Tensor

from narrowgauge.core.backend import implementation


class Sum(NamedTuple):
    """`alpha * a @ b.mT + beta * c + diagonal * I`, for stacks of bfloat16 or float16 matrices."""

    a: Tensor
    b: Tensor
    c: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    diagonal: float = 0.0
    # A hint to start with the last matrix: what the kernel before wrote last is still in L2.
    backwards: bool = False
    # A chain of short products is bound by memory. So a result may leave most blocks above the diagonal
    # unwritten, and store the others in its own order, if it goes only to products of the same shape that
    # know it. They read a, b and c that way.
    writes_lower: bool = False
    reads_lower: bool = False

    def empty_result(self) -> Tensor:
        return self.a.new_empty((*self.a.shape[:2], self.b.shape[1]))

    def factors(self) -> tuple[float, float, float]:
        """As floats, since an int would compile another kernel."""
        return float(self.alpha), float(self.beta), float(self.diagonal)


def symmetric_product(terms: Sum, backend: str) -> Tensor:
    """Summed in float32, rounded once, and exactly symmetric. Either triangle may be the one computed."""
    out = terms.empty_result()
    implementation(__name__, backend if terms.a.numel() else "reference").symmetric(terms, out)
    return out


def general_product(terms: Sum, backend: str, out: Tensor | None = None) -> Tensor:
    """The same kernels on every tile. Unlike cuBLAS's, they read `c` where it lies and can be replayed."""
    out = terms.empty_result() if out is None else out
    implementation(__name__, backend).general(terms, out)
    return out
