"""A whole benchmark of Muon's parts: check each contender, time them, and report."""

from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from narrowgauge.bench import output, timing
from narrowgauge.bench.muon import contenders
from narrowgauge.core.errors import UserError

FORMAT, VERSION = "narrowgauge.bench.muon", 1
SHAPES = [*((side, side) for side in (256, 512, 1024, 4096, 8192)), (2048, 7168), (128, 768, 2048)]
# Times the baseline's own distance from float64.
_TOLERANCE = 1.5


class Result(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    contender: str
    milliseconds: float
    speedup: float
    error: float

    @property
    def label(self) -> str:
        return f"{self.operation}, {' x '.join(map(str, self.shape))}"


def parse_shape(text: str) -> tuple[int, ...]:
    try:
        shape = tuple(map(int, text.split(",")))
    except ValueError:
        shape = ()
    if len(shape) not in (2, 3) or not all(1 <= size <= 2**20 for size in shape):
        raise UserError(f"a shape is M,N or B,M,N, each from 1 to 2^20; got {text!r}")
    return shape


def run(
    shapes: list[tuple[int, ...]],
    device: torch.device,
    *,
    rounds: int,
    with_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    console, setup = output.start(device, rounds, json, plot)
    with_emerging = with_peers and "emerging" in output.installed_peers()
    results = []
    for shape in shapes:
        with output.explaining_out_of_memory(setup, shape):
            results += _measure(shape, device, rounds, with_emerging)
        if json is not None:
            output.write_json(json, FORMAT, VERSION, setup, results=[result._asdict() for result in results])
    table = output.make_table(["bf16", "", "ms", "x torch", "from float64"])
    for result in results:
        figures = (f"{result.milliseconds:.3f}", f"{result.speedup:.2f}", f"{result.error:.2%}")
        table.add_row(result.label if result.contender == "torch" else "", result.contender, *figures)
    console.print(table)
    if plot is not None:
        output.write_plot(plot, _draw(results, f"Muon's parts: {setup.caption()}"))


def _measure(shape: tuple[int, ...], device: torch.device, rounds: int, with_peer: bool) -> list[Result]:
    x = torch.randn(
        shape, generator=torch.Generator(device).manual_seed(0), dtype=torch.bfloat16, device=device
    )
    results = []
    for race in (contenders.product(x), contenders.iteration(x, with_peer)):
        exact = race.exact()
        errors = {name: float((call() - exact).norm() / exact.norm()) for name, call in race.calls.items()}
        for name, error in errors.items():
            if not error <= _TOLERANCE * max(errors["torch"], 2**-9):
                raise UserError(
                    f"{name}: {race.name} is {error:.2%} from float64, "
                    f"where torch's is {errors['torch']:.2%}, so it is not timed"
                )
        times = timing.alternate(race.calls, rounds)
        results += [
            Result(race.name, shape, name, time, times["torch"] / time, errors[name])
            for name, time in times.items()
        ]
    return results


def _draw(results: list[Result], title: str) -> Figure:
    shown = sorted((result for result in results if result.contender != "torch"), key=lambda r: r.operation)
    bars = {f"{result.label}: {result.contender}": result.speedup for result in shown}
    return output.draw_ratios(
        bars, "speed over torch's", title, [name for name in bars if not name.endswith("ours")]
    )
