"""Whether a result is right: its distance from the truth, beside the reference's and beside doing nothing."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.suite.contract import Rules

# Elements whose error is judged together, so that a wrong row cannot hide in a large tensor.
_RUN = 128
# Elements that are widened to float64 at a time.
_SLAB = 2**24
# Wide results owe more of their error to the order of sums, and to fast exp and division, than to rounding.
_SLACK = {torch.float32: 1e-5, torch.float64: 1e-12}


class Mismatch(Exception):
    pass


class Expected(NamedTuple):
    reference: Any
    truth: Any
    before: Mapping[int, Any]
    # By argument, what the reference and the truth left in it.
    left: Mapping[int, tuple[Any, Any]] = {}


class Distance(NamedTuple):
    """Between two tensors, wherever both are finite."""

    norm: float
    element: float  # the largest
    run: float  # the largest norm of a run
    place: int = 0  # of the largest element


def outputs(result: Any, like: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(like, tuple) and isinstance(result, tuple | list) else (result,)


def compare(result: Any, expected: Expected, rules: Rules, left: Mapping[int, Any] | None = None) -> float:
    """Returns the largest error as a share of what is allowed, or raises `Mismatch`."""
    reference = expected.reference
    if isinstance(reference, tuple):
        _check_container("the result", result, reference)
    parts = zip(*(outputs(each, reference) for each in (result, reference, expected.truth)), strict=True)
    shares = [
        _compare(
            f"output {index}", got, plain, truth, expected.before.get(index), rules.tolerances.get(index)
        )
        for index, (got, plain, truth) in enumerate(parts)
    ]
    for index, got in (left or {}).items():
        name = f"argument {index}"
        shares.append(_compare(name, got, *expected.left[index], None, rules.tolerances.get(name)))
    return max(shares, default=0.0)


def _compare(name: str, got: Any, reference: Any, truth: Any, before: Any, tolerance: float | None) -> float:
    if isinstance(reference, Mapping | tuple | list):
        _check_container(name, got, reference)
        shares = [0.0]
        for key in reference if isinstance(reference, Mapping) else range(len(reference)):
            old = None if before is None else before[key]
            shares.append(_compare(f"{name}[{key!r}]", got[key], reference[key], truth[key], old, tolerance))
        return max(shares)
    if isinstance(reference, Tensor):
        _check_tensor(name, got, reference)
        if reference.is_floating_point() or reference.is_complex():
            return _compare_floats(name, got, reference, truth, before, tolerance)
        _compare_exactly(name, got, truth)
    elif not isinstance(got, type(reference)):
        raise Mismatch(f"{name} must be {_kind(reference)}; got {_kind(got)}")
    elif isinstance(reference, float):
        got, reference, truth, before = (
            torch.tensor(float(value or 0), dtype=torch.float64) for value in (got, reference, truth, before)
        )
        return _compare_floats(name, got, reference.float(), truth, before, tolerance)
    elif got != truth:
        raise Mismatch(f"{name} must be {truth!r}; got {got!r}")
    return 0.0


def _kind(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {sorted(map(str, value))}"
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"


def _check_container(name: str, got: Any, reference: Any) -> None:
    if _kind(got) != _kind(reference) or (isinstance(reference, Mapping) and set(got) != set(reference)):
        raise Mismatch(f"{name} must be {_kind(reference)}; got {_kind(got).removeprefix('of type ')}")


def _check_tensor(name: str, got: object, reference: Tensor) -> None:
    if not isinstance(got, Tensor):
        raise Mismatch(f"{name} must be a tensor; got {_kind(got).removeprefix('of type ')}")
    for fact in ("shape", "dtype", "device", "layout"):
        if (theirs := getattr(got, fact)) != (needed := getattr(reference, fact)):
            needed, theirs = (tuple(needed), tuple(theirs)) if fact == "shape" else (needed, theirs)
            raise Mismatch(f"{name} must have {fact} {needed}; got {theirs}")


def _compare_exactly(name: str, got: Tensor, truth: Tensor) -> None:
    wrong = _flat(got) != _flat(truth)
    if count := int(wrong.sum()):
        first = _show(got, truth, int(wrong.byte().argmax()))
        raise Mismatch(f"{name} differs in {count} of {got.numel()} elements; the first is {first}")


def _compare_floats(
    name: str, got: Tensor, reference: Tensor, truth: Tensor, before: Tensor | None, tolerance: float | None
) -> float:
    if not got.numel():
        return 0.0
    if (place := _first_wrong_special(got, truth)) is not None:
        raise Mismatch(f"{name} has a NaN or a wrong infinity: {_show(got, truth, place)}")
    whole, error = _distance(None, truth), _distance(got, truth)
    signal = whole if before is None else _distance(before.expand(truth.shape), truth)
    allowed = _allowance(reference.dtype.to_real(), whole, signal, _distance(reference, truth), tolerance)
    of = "the truth's" if before is None else "the true update's"
    scales = (f"{of} norm", f"{of} largest magnitude", f"{of} largest norm over {_RUN} elements")
    for scale, size, actual, limit in zip(scales, signal[:3], error[:3], allowed[:3], strict=True):
        if actual > limit:
            by = f"{actual / size:.3g} of {scale}, where {limit / size:.3g} is allowed" if size else ""
            by = by or f"{error.element:.3g}, where {of} norm is zero"
            raise Mismatch(f"{name} is off by {by}; the worst is {_show(got, truth, error.place)}")
    return max(actual / limit if limit else 0.0 for actual, limit in zip(error[:3], allowed[:3], strict=True))


def _allowance(
    dtype: torch.dtype, whole: Distance, signal: Distance, own: Distance, tolerance: float | None
) -> Distance:
    """From the sizes of the truth, of what must be learnt, and of the reference's own error."""
    if not signal.norm:
        return Distance(0.0, 0.0, 0.0)
    run = max(0.25 * signal.run, 4 * own.run)
    if tolerance is not None:
        return Distance(tolerance * signal.norm, math.inf, max(run, 4 * tolerance * signal.run))
    # Wide results are rounded at every operation, where narrow ones are computed in float32 and rounded once.
    step, slack = torch.finfo(dtype).eps * (4 if dtype in _SLACK else 1), _SLACK.get(dtype, 0.0)
    element = max(2 * step * whole.element, 4 * slack * signal.element, 6 * own.element)
    # FP8's steps are so coarse that only a few elements may be one off.
    rounding = step / (8 if dtype.itemsize == 1 else 2) * whole.norm
    norm = max(rounding, 2 * step * whole.element, slack * signal.norm, 3 * own.norm)
    # However coarse the dtype, zeros and skipped updates stay out of reach.
    return Distance(min(norm, max(signal.norm / 2, 1.5 * own.norm)), element, run)


def _flat(x: Tensor) -> Tensor:
    x = x.detach().to_dense().resolve_conj()
    return (torch.view_as_real(x) if x.is_complex() else x).flatten()


def _first_wrong_special(got: Tensor, truth: Tensor) -> int | None:
    for index, slabs in enumerate(zip(_flat(got).split(_SLAB), _flat(truth).split(_SLAB), strict=True)):
        ours, true = (slab.double() for slab in slabs)
        wrong = ~(ours.isfinite() & true.isfinite()) & (ours != true)
        if wrong.any():
            return index * _SLAB + int(wrong.byte().argmax())
    return None


def _distance(x: Tensor | None, truth: Tensor) -> Distance:
    """None stands for zeros."""
    flat, squares, run, element, place = None if x is None else _flat(x), 0.0, 0.0, 0.0, 0
    for index, slab in enumerate(_flat(truth).split(_SLAB)):
        start = index * _SLAB
        gap = slab.double() - (0 if flat is None else flat[start : start + _SLAB].double())
        gap = gap.nan_to_num_(0, 0, 0).abs_()
        runs = torch.nn.functional.pad(gap, (0, -len(gap) % _RUN)).view(-1, _RUN).square().sum(1)
        squares, run = squares + float(runs.sum()), max(run, float(runs.max()))
        if (largest := float(gap.max())) > element:
            element, place = largest, start + int(gap.argmax())
    return Distance(math.sqrt(squares), element, math.sqrt(run), place)


def _show(got: Tensor, truth: Tensor, place: int) -> str:
    values = [_flat(x)[place].cpu() for x in (got, truth)]
    ours, true = (f"{float(x.double()):.7g}" if x.is_floating_point() else x.item() for x in values)
    index: list[int] = []
    for size in reversed((*got.shape, 2) if got.is_complex() else got.shape):
        place, coordinate = divmod(place, size)
        index.insert(0, coordinate)
    return f"{ours} at {index}, which should be {true}"
