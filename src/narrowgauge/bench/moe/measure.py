"""Check, then time, every contender on one shape."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.bench import holding, timing
from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.moe import peers
from narrowgauge.bench.moe.cases import Case, Shape
from narrowgauge.integrations.transformers import IMPLEMENTATIONS
from narrowgauge.moe import cast_weights

EAGER, COMPILED = "transformers eager", "transformers compiled"
_FP4_TOLERANCE, _FP8_TOLERANCE, _BF16_TOLERANCE = 0.3, 0.09, 0.015


class Contender(NamedTuple):
    name: str
    implementation: str
    tolerance: float
    case: Case
    forward: Callable[[Tensor], Tensor]
    mode: str = "keep"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.case.block.experts.config._experts_implementation = self.implementation
        with cast_weights(self.mode):
            yield

    def step(self) -> dict[str, Tensor]:
        leaves = self.case.leaves()
        with self.active():
            out = self.forward(self.case.x)
            gradients = torch.autograd.grad(out, list(leaves.values()), self.case.grad)
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


class Row(NamedTuple):
    name: str
    milliseconds: float
    errors: dict[str, float]
    activation_bytes: int
    cast_weight_bytes: int
    peak_bytes: int  # of a step, gradients included
    held_milliseconds: dict[int, float]  # by the SMs that another stream holds


class Result(NamedTuple):
    shape: Shape
    skewed_share: float
    rows: list[Row]

    def speedup(self, row: Row, baseline: str) -> float | None:
        return next(
            (other.milliseconds / row.milliseconds for other in self.rows if other.name == baseline), None
        )


def measure(
    shape: Shape,
    device: torch.device,
    rounds: int,
    *,
    with_compiled: bool,
    with_peers: bool,
    held: Sequence[int],
) -> Result:
    case = Case.draw(shape, device)
    skewed, share = case.skewed()
    entrants = [*_contenders(case, with_compiled, with_peers)]
    errors = _check(entrants, case)
    entrants.append(Contender("fp8, skewed", IMPLEMENTATIONS["fp8"], _FP8_TOLERANCE, skewed, case.block))
    errors |= _check(entrants[-1:], skewed)
    times = timing.alternate({entrant.name: entrant.step for entrant in entrants}, rounds)
    rows = []
    for each in entrants:
        ms, peak = times[each.name], _peak_bytes(each)
        slowed = {sms: holding.time_call(each.step, sms, ms) for sms in held}
        rows.append(Row(each.name, ms, errors[each.name], *_kept_bytes(each), peak, slowed))
    return Result(shape, share, rows)


def _contenders(case: Case, with_compiled: bool, with_peers: bool) -> Iterator[Contender]:
    yield Contender(EAGER, "grouped_mm", _BF16_TOLERANCE, case, case.block)
    if with_compiled:
        torch.compiler.reset()
        # Its softmax rounds differently, so it may break a tie between two experts the other way.
        yield Contender(COMPILED, "grouped_mm", _FP8_TOLERANCE, case, torch.compile(case.block))
    for name, implementation in peers.installed().items() if with_peers else ():
        yield Contender(name, implementation, _BF16_TOLERANCE, case, case.block)
    yield Contender("bf16", IMPLEMENTATIONS["bf16"], _BF16_TOLERANCE, case, case.block)
    yield Contender("mxfp8", IMPLEMENTATIONS["mxfp8"], _FP8_TOLERANCE, case, case.block)
    yield Contender("fp8", IMPLEMENTATIONS["fp8"], _FP8_TOLERANCE, case, case.block)
    yield Contender("fp8, recast", IMPLEMENTATIONS["fp8"], _FP8_TOLERANCE, case, case.block, "recast")
    for recipe in ("mxfp4", "nvfp4", "nvfp4a16"):
        yield Contender(recipe, IMPLEMENTATIONS[recipe], _FP4_TOLERANCE, case, case.block)


def _check(entrants: list[Contender], case: Case) -> dict[str, dict[str, float]]:
    exact = case.exact()
    return {each.name: check_errors(each.name, each.step(), exact, each.tolerance) for each in entrants}


def _peak_bytes(entrant: Contender) -> int:
    if not entrant.case.x.is_cuda:
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    entrant.step()
    return torch.cuda.max_memory_allocated() - before


def _kept_bytes(entrant: Contender) -> tuple[int, int]:
    """What forward saves, x included and parameters not: activations, and cast weights."""
    saved = _saved_bytes(entrant)
    without_casts = _saved_bytes(entrant._replace(mode="recast"))
    return without_casts, saved - without_casts


def _saved_bytes(entrant: Contender) -> int:
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with entrant.active(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        entrant.forward(entrant.case.x)
    for weight in entrant.case.block.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())
