"""Races among ranks: check each contender, time them, and report."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from narrowgauge.bench import output
from narrowgauge.bench.comm import worlds
from narrowgauge.bench.comm.races import Race
from narrowgauge.bench.comm.worlds import World
from narrowgauge.core.errors import UserError

_TOLERANCE, _NARROW_TOLERANCE = 0.01, 0.05


class Result(NamedTuple):
    operation: str
    contender: str
    microseconds: float
    over_first: float  # its time over the baseline's
    gigabytes_per_second: float | None  # each input read once and each output written once, in this process
    error: float | None


def run_races(
    world: World,
    races: Iterable[Race],
    format: tuple[str, int],
    sizes: dict[str, object],
    too_large: tuple[str, str],
    rounds: int,
    json: Path | None,
    plot: Path | None,
) -> None:
    """The first race is a copy. `too_large` says what would not fit in memory, and what to do then."""
    reports = world.groups[0].rank() == 0
    console, setup = output.start(world.device, rounds, json, plot, quiet=not reports)
    console.print(world.description, soft_wrap=True)
    with output.explaining_out_of_memory(setup, *too_large):
        results = [result for race in races for result in _measure(world, race, rounds)]
    if not reports:
        return
    if json is not None:
        sizes = {"ranks": world.size, "where": world.description, **sizes}
        output.write_json(
            json, format[0], format[1], setup, **sizes, results=[each._asdict() for each in results]
        )
    table = output.make_table(["", "", "us", "x first", "of copy", "error"])
    copy_speed = results[0].gigabytes_per_second or 1
    for before, (operation, contender, time, ratio, speed, error) in zip(
        [None, *results], results, strict=False
    ):
        shares = (
            "" if speed is None else f"{speed / copy_speed:.0%}",
            "" if error is None else f"{error:.2%}",
        )
        label = "" if before is not None and before.operation == operation else operation
        table.add_row(label, contender, f"{time:.1f}", f"{ratio:.2f}", *shares)
    console.print(table)
    if plot is not None:
        bars = {f"{each.operation}: {each.contender}": each.over_first for each in results}
        title = f"{world.description}\n{setup.caption()}"
        output.write_plot(plot, output.draw_ratios(bars, "time over the operation's first contender", title))


def _measure(world: World, race: Race, rounds: int) -> list[Result]:
    errors, moved = {}, 0
    for name, work in race.works.items():
        if name in race.unchecked:
            continue
        outs = world.run(work)
        exact = (race.exact(group.rank()).float() for group in world.groups)
        own = [float((out - want).norm() / want.norm()) for out, want in zip(outs, exact, strict=True)]
        errors[name] = world.slowest(max(error if error == error else float("inf") for error in own))
        if errors[name] > (_NARROW_TOLERANCE if "8" in name else _TOLERANCE):
            raise UserError(f"{race.name}, {name}: the result is {errors[name]:.2%} off, so it is not timed")
        moved = (race.input_bytes or 0) + (race.output_bytes or sum(out.nbytes for out in outs))
        del outs
    torch.cuda.empty_cache()
    times = worlds.alternate(world, race.works, race.repeats, rounds)
    baseline = next(iter(times.values()))
    return [
        Result(
            race.name,
            name,
            time,
            time / baseline,
            moved / time / 1000 if race.input_bytes else None,
            errors.get(name),
        )
        for name, time in times.items()
    ]
