"""`narrowgauge bench experts`: the experts alone, for each model family and for changing lengths."""

from pathlib import Path

import torch
from rich.table import Table

from narrowgauge.bench import output
from narrowgauge.bench.moe import families, lengths
from narrowgauge.bench.moe.cases import Shape

FORMAT, VERSION = "narrowgauge.bench.experts", 1


def run(shape: Shape, device: torch.device, *, rounds: int, json: Path | None, plot: Path | None) -> None:
    console, setup = output.start(device, rounds, json, plot)
    with output.explaining_out_of_memory(setup, shape):
        by_family = families.measure(shape, device, rounds)
        console.print(_families_table(shape, by_family))
        by_length = lengths.measure(shape, device, rounds)
        console.print(_lengths_table(by_length))
    if json is not None:
        rows = {
            "families": [row._asdict() for row in by_family],
            "lengths": [row._asdict() for row in by_length],
        }
        output.write_json(json, FORMAT, VERSION, setup, shape=shape._asdict(), **rows)
    if plot is not None:
        ratios = {f"{row.family}, {row.recipe}": row.over_swiglu for row in by_family}
        title = f"Experts, forward and backward: {setup.caption()}"
        output.write_plot(plot, output.draw_ratios(ratios, "time over SwiGLU's", title))


def _families_table(shape: Shape, rows: list[families.Row]) -> Table:
    table = output.make_table([shape.name, "recipe", "ms", "over SwiGLU", "worst error"])
    for row in rows:
        figures = (f"{row.milliseconds:.2f}", f"{row.over_swiglu:.3f}", f"{max(row.errors.values()):.2%}")
        table.add_row(row.family, row.recipe, *figures)
    return table


def _lengths_table(rows: list[lengths.Row]) -> Table:
    table = output.make_table(["token count", "launch plans", "host, us", "reserved, MiB"])
    for row in rows:
        case = ("changing" if row.changing else "fixed", "on" if row.replayed else "off")
        table.add_row(*case, f"{row.host_microseconds:.0f}", f"{row.reserved_bytes / 2**20:,.0f}")
    return table
