"""Refusing to time a contender whose results are wrong."""

from torch import Tensor

from narrowgauge.core.errors import UserError


def check_errors(
    contender: str,
    results: dict[str, Tensor],
    exact: dict[str, Tensor],
    tolerance: float,
    source: str = "float64",
) -> dict[str, float]:
    """Returns each result's relative error, in the Frobenius norm."""
    errors = {
        name: float((got - exact[name]).norm() / exact[name].norm().clamp(min=1e-30))
        for name, got in results.items()
    }
    check_tolerance(contender, errors, tolerance, source)
    return errors


def check_tolerance(
    contender: str, errors: dict[str, float], tolerance: float, source: str = "float64"
) -> None:
    for name, error in errors.items():
        if not error <= tolerance:
            raise UserError(
                f"{contender}: {name} is {error:.2%} from {source}, over {tolerance:.1%}, so it is not timed"
            )
