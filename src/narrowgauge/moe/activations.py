"""The experts' activations. Each is written once: torch runs it as it stands, and the kernels compile it.

So a function may use only arithmetic, `sigmoid`, and what `torch` and `triton.language` both have, as `ops`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch as ops
from torch import Tensor, sigmoid

from narrowgauge.core.errors import check_choice, check_flag, check_number

# Takes x and `alpha`, and returns its value and its slope.
_Function = Callable[[Tensor, float], tuple[Tensor, Tensor]]
FUNCTIONS: dict[str, _Function] = {}


def _entry(function: _Function) -> _Function:
    FUNCTIONS[function.__name__] = function
    return function


@_entry
def silu(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    s = sigmoid(alpha * x)
    y = x * s
    return y, s + alpha * y * (1 - s)


@_entry
def gelu(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    # Abramowitz and Stegun 26.2.17, good to 7.5e-8. `erf` would branch, spill, and not share the density.
    density = 0.3989422804014327 * ops.exp2(-0.7213475204444817 * x * x)
    t = 1 / (1 + 0.2316419 * ops.abs(x))
    series = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    cdf = ops.where(x < 0, density * t * series, 1 - density * t * series)
    return x * cdf, cdf + x * density


@_entry
def gelu_tanh(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the constants include that 2.
    square = x * x
    s = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * square))
    y = x * s
    return y, s + y * (1 - s) * (1.5957691216057308 + 0.21406444881780076 * square)


@_entry
def relu(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    return ops.where(x <= 0, 0.0, x), ops.where(x <= 0, 0.0, 1.0)


@_entry
def relu2(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    y = ops.where(x <= 0, 0.0, x)
    return y * y, 2 * y


def gated(
    gate: Tensor, up: Any, FUNCTION: Any, LIMIT: Any, ALPHA: Any, UP_OFFSET: Any
) -> tuple[Any, Any, Any, Any]:
    """The result's factors f and u, f's slope, and the result's derivative by up, which may be None."""
    if LIMIT is None:
        f, slope = FUNCTION(gate, ALPHA)
        by_up = f
    else:
        f, slope = FUNCTION(ops.where(gate > LIMIT, LIMIT, gate), ALPHA)
        slope, by_up = ops.where(gate > LIMIT, 0.0, slope), ops.where(ops.abs(up) > LIMIT, 0.0, f)
        up = ops.where(up > LIMIT, LIMIT, ops.where(up < -LIMIT, -LIMIT, up))
    if up is None:
        u = 1.0
    elif UP_OFFSET != 0:
        u = up + UP_OFFSET
    else:
        u = up
    return f, u, slope, by_up


@dataclasses.dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or without a gate `f(x)`.

    Attributes:
        function: f: "silu", "gelu", "gelu_tanh", "relu" or "relu2".
        gated: The first projection gives a gate and an up, and so is twice as wide.
        interleaved: They alternate, gate first, and are not one after the other.
        limit: None for no clamps.
        alpha: "silu" is `x * sigmoid(alpha * x)`.
        up_offset: As above.
    """

    function: str = "silu"
    _: dataclasses.KW_ONLY
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        check_choice("the activation's function", self.function, FUNCTIONS)
        for name in ("gated", "interleaved"):
            check_flag(name, getattr(self, name))
        for name in ("alpha", "up_offset") if self.limit is None else ("limit", "alpha", "up_offset"):
            check_number(name, getattr(self, name), 0 if name == "limit" else -ops.inf)
            # A kernel is compiled for each, and cannot take NumPy's.
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f'only "silu" takes alpha; got {self.alpha} for {self.function!r}')
        if not self.gated and (self.interleaved or self.limit is not None or self.up_offset):
            raise ValueError(f"interleaved, limit and up_offset need gated=True; got {self}")

    def __call__(self, preactivations: Tensor) -> Tensor:
        """In plain torch: (..., 2I) to (..., I), if it is gated."""
        f, u, _, _ = gated(
            *split(self, [preactivations]), FUNCTIONS[self.function], self.limit, self.alpha, self.up_offset
        )
        return f * u


SWIGLU = Activation()


def as_activation(activation: object) -> Activation | Callable[[Tensor], Tensor]:
    """What a user passed, as an `Activation` or as a function of their own."""
    if activation is None:
        return SWIGLU
    if isinstance(activation, str):
        return Activation(activation)
    if not callable(activation):
        raise TypeError(
            f"activation must be an ng.moe.Activation, a name or callable; got {type(activation).__name__}"
        )
    return activation


def split(activation: Activation, preact: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Views of the gate and of up, which is None if not gated. `preact` is one matrix, or those two."""
    if len(preact) == 2:
        return preact[0], preact[1]
    if not activation.gated:
        return preact[0], None
    if activation.interleaved:
        return preact[0][..., 0::2], preact[0][..., 1::2]
    width = preact[0].shape[-1] // 2
    return preact[0][..., :width], preact[0][..., width:]
