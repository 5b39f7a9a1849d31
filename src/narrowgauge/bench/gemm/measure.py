"""Check, then time, every contender on one shape."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from narrowgauge.bench import timing
from narrowgauge.bench.accuracy import check_tolerance
from narrowgauge.bench.gemm import contenders
from narrowgauge.bench.gemm.cases import Case, Shape
from narrowgauge.gemm import grouped_mm


class Result(NamedTuple):
    shape: Shape
    milliseconds: dict[str, float]
    errors: dict[str, dict[str, float]]  # by contender, then by output
    kept_bytes_per_element: float


def measure(shape: Shape, device: torch.device, peers: list[str], rounds: int) -> Result:
    case = Case.draw(shape, device)
    milliseconds: dict[str, float] = {}
    errors: dict[str, dict[str, float]] = {}
    for entrants in (contenders.training_steps, contenders.kernels, contenders.nvfp4_gemms):
        _race(entrants(case, peers), rounds, milliseconds, errors)
    milliseconds |= timing.alternate(contenders.casts(case), rounds)
    return Result(shape, milliseconds, errors, _kept_bytes(case) / (case.x.numel() + case.w.numel()))


def _race(
    entrants: Iterable[contenders.Contender],
    rounds: int,
    milliseconds: dict[str, float],
    errors: dict[str, dict[str, float]],
) -> None:
    calls = {}
    for name, case, tolerance, call in entrants:
        errors[name] = {output: case.error(output, result) for output, result in call().items()}
        check_tolerance(name, errors[name], tolerance)
        calls[name] = call
    milliseconds |= timing.alternate(calls, rounds)


def _kept_bytes(case: Case) -> int:
    """All the memory that the fp8 recipe holds between forward and backward."""
    sizes = []

    def record(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.untyped_storage().nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        grouped_mm(case.x, case.w, case.offs(), recipe="fp8")
    return sum(sizes)
