"""A whole benchmark of the MoE block: measure each shape, and report."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.table import Table

from narrowgauge.bench import output
from narrowgauge.bench.moe.cases import Shape
from narrowgauge.bench.moe.measure import COMPILED, EAGER, Result, measure
from narrowgauge.gemm import RECIPES

FORMAT, VERSION = "narrowgauge.bench.moe", 1


def run(
    shapes: list[Shape],
    device: torch.device,
    *,
    rounds: int,
    with_compiled: bool,
    with_peers: bool,
    held: list[int],
    json: Path | None,
    plot: Path | None,
) -> None:
    console, setup = output.start(device, rounds, json, plot)
    results = []
    for shape in shapes:
        with output.explaining_out_of_memory(setup, shape):
            results.append(
                measure(shape, device, rounds, with_compiled=with_compiled, with_peers=with_peers, held=held)
            )
        console.print(_table(results[-1]))
        if json is not None:
            output.write_json(json, FORMAT, VERSION, setup, results=list(map(_as_json, results)))
    if plot is not None:
        output.write_plot(plot, _draw(results, f"An MoE block, forward and backward: {setup.caption()}"))


def _as_json(result: Result) -> dict[str, object]:
    return result._asdict() | {
        "shape": result.shape._asdict(),
        "rows": [row._asdict() for row in result.rows],
    }


def _table(result: Result) -> Table:
    table = output.make_table(
        [
            result.shape.name,
            "ms",
            "x eager",
            "x compiled",
            "worst error",
            "activations, MiB",
            "cast weights, MiB",
            "peak, MiB",
            *(f"time with {sms} SMs held" for sms in result.rows[0].held_milliseconds),
        ]
    )
    table.caption = f"skewed: a quarter of the experts take {result.skewed_share:.0%} of the tokens"
    for row in result.rows:
        speedups = (result.speedup(row, baseline) for baseline in (EAGER, COMPILED))
        table.add_row(
            row.name,
            f"{row.milliseconds:.2f}",
            *("" if speedup is None else f"{speedup:.2f}" for speedup in speedups),
            f"{max(row.errors.values()):.2%}",
            *(
                f"{size / 2**20:,.0f}"
                for size in (row.activation_bytes, row.cast_weight_bytes, row.peak_bytes)
            ),
            *(f"{ms / row.milliseconds:.2f}x" for ms in row.held_milliseconds.values()),
        )
    return table


def _draw(results: list[Result], title: str) -> Figure:
    figure = Figure(figsize=(max(9, 3 + 3 * len(results)), 3.5), dpi=130, layout="constrained")
    for panel, result in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results, strict=True
    ):
        names, times = [row.name for row in result.rows], [row.milliseconds for row in result.rows]
        bars = panel.barh(
            names, times, color=["C0" if name.split(",")[0] in RECIPES else "C7" for name in names]
        )
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=result.shape.name, xlabel="milliseconds", ylim=(len(names) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    return figure
