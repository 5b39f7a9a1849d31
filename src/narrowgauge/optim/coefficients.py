"""The (a, b, c) of each Newton-Schulz step, `X <- a X + (b A + c A A) X` with `A = X X^T`.

The named sets are those published in NVIDIA's Emerging-Optimizers.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from narrowgauge.core.errors import check_choice, check_number

Triple = tuple[float, float, float]
Coefficients = str | Sequence[float] | Sequence[Sequence[float]]
MAX_STEPS = 99
_MARGIN = 1.01

SIMPLE = (3.4445, -4.775, 2.0315)
_CYCLING: dict[str, list[Triple]] = {
    "simple": [SIMPLE],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
    "cubic5": [
        (3.3656576, -3.3420992, 0.0),
        (2.5744352, -1.4957376, 0.0),
        (2.5368962, -1.4312570, 0.0),
        (2.4418906, -1.2764040, 0.0),
        (2.2230472, -0.9630650, 0.0),
    ],
}
_REPEATING_THE_LAST: dict[str, list[Triple]] = {
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        # As published, a rank-one matrix diverges once rounding lifts its singular value above 1.
        (8.4703 / _MARGIN, -25.1081 / _MARGIN**3, 18.6293 / _MARGIN**5),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [*[SIMPLE] * 8, (2.0, -1.5, 0.5)],
}
NAMES = (*_CYCLING, *_REPEATING_THE_LAST)


def for_each_step(coefficients: Coefficients, steps: int) -> tuple[Triple, ...]:
    """From a name, one triple, or several that cycle."""
    if not isinstance(steps, int | Integral) or not 0 <= steps <= MAX_STEPS:
        raise ValueError(f"the number of steps must be from 0 to {MAX_STEPS}; got {steps!r}")
    if not isinstance(coefficients, str):
        triples = _custom(coefficients)
    else:
        check_choice("coefficients", coefficients, NAMES)
        if coefficients == "cubic5" and steps != 5:
            raise ValueError(f"'cubic5' needs exactly 5 steps; got {steps}")
        if coefficients in _REPEATING_THE_LAST:
            triples = _REPEATING_THE_LAST[coefficients]
            return tuple(triples[min(step, len(triples) - 1)] for step in range(steps))
        triples = _CYCLING[coefficients]
    return tuple(triples[step % len(triples)] for step in range(steps))


def _custom(coefficients: Any) -> list[Triple]:
    is_nested = isinstance(coefficients, tuple | list) and any(
        isinstance(v, tuple | list) for v in coefficients
    )
    triples = coefficients if is_nested else [coefficients]
    for triple in triples:
        if not isinstance(triple, tuple | list) or len(triple) != 3:
            raise ValueError(
                f"coefficients must be a name, (a, b, c), or a sequence of those triples; got {triple!r}"
            )
        for value in triple:
            check_number("a coefficient", value)
    return [(float(a), float(b), float(c)) for a, b, c in triples]
