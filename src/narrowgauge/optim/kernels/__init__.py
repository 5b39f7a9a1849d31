"""The passes before and after the iteration, and the back end that supplies them."""

from typing import NamedTuple, Protocol, cast

from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.formats import ceil_div

TILE = (64, 128)


class Momentum(NamedTuple):
    value: float
    nesterov: bool


class Descent(NamedTuple):
    lr: float | Tensor  # a tensor is on the parameters' device
    weight_decay: float


class Kernels(Protocol):
    """`staged` is a dense bfloat16 stack, zero-padded. The others are stacks with any strides."""

    def stage(
        self,
        x: Tensor,
        buffer: Tensor | None,
        momentum: Momentum | None,
        staged: Tensor | None,
        sum_squares: Tensor,
    ) -> None:
        """Copy x or, with a buffer, advance it and copy Muon's direction. Without `staged`, only measure x.

        Each row of `sum_squares` adds up to one matrix's squared norm. In float64 that can neither overflow
        nor underflow, so the result does not depend on x's scale.
        """

    def normalize(self, staged: Tensor, sum_squares: Tensor, norm: float, out: Tensor) -> None:
        """Scale each matrix to this norm, unless it is zero. `out` may be a view of `staged`."""

    def apply(self, result: Tensor, scale: float, descent: Descent | None, target: Tensor) -> None:
        """`target = target * (1 - lr * weight_decay) - lr * scale * result`, or else `scale * result`."""


def kernels(backend: str) -> Kernels:
    """These run at memory speed, so Hopper has none of its own."""
    return cast(Kernels, implementation(__name__, "triton" if backend == "hopper" else backend))


def count_tiles(rows: int, columns: int) -> int:
    return ceil_div(rows, TILE[0]) * ceil_div(columns, TILE[1])
