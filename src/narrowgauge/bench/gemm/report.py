"""Results as ratios, as a table, as JSON and as a plot."""

import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from rich.table import Table

from narrowgauge.bench import output
from narrowgauge.bench.gemm.measure import Result

FORMAT, VERSION = "narrowgauge.bench.gemm", 1

# Each ratio is the baseline's time over the contender's.
BASELINES = {
    "fp8": "torch bf16",
    "mxfp8": "torch bf16",
    "bf16": "torch bf16",
    "torchao": "torch bf16",
    "forward": "DeepGEMM forward",
    "wgrad": "DeepGEMM wgrad",
    "nvfp4": "torch forward",
    "cast x": "copy x",
    "cast grad": "copy grad",
}
_LABELS = {"fp8": "fp8", "mxfp8": "mxfp8", "bf16": "bf16", "torchao": "torchao FP8 rowwise"}


class Report(NamedTuple):
    setup: output.Setup
    results: list[Result]

    def summary(self) -> dict[str, dict[str, float]]:
        by_shape = [ratios(result) for result in self.results]
        columns = {name: [row[name] for row in by_shape] for name in by_shape[0]}
        return {
            "geometric mean": {name: statistics.geometric_mean(values) for name, values in columns.items()},
            "lowest": {name: min(values) for name, values in columns.items()},
        }


def ratios(result: Result) -> dict[str, float]:
    times = result.milliseconds
    return {
        name: times[base] / times[name] for name, base in BASELINES.items() if name in times and base in times
    }


def table(report: Report) -> Table:
    summary = report.summary()
    names = list(summary["lowest"])
    plain = ["torch bf16\nms", "fp8\nms", "forward\nTFLOP/s", "wgrad\nTFLOP/s", "fp8\nerror", "kept\nB/elem"]
    compared = [f"{name} vs\n{BASELINES[name].split()[0]}" for name in names]
    grid = output.make_table(["M, N, K, G", *plain, *compared])
    for result in report.results:
        (rows, outputs, inputs, _), times = result.shape, result.milliseconds
        grid.add_row(
            ", ".join(map(str, result.shape)),
            *(f"{times[name]:.2f}" for name in ("torch bf16", "fp8")),
            *(f"{2e-9 * rows * outputs * inputs / times[name]:.0f}" for name in ("forward", "wgrad")),
            f"{max(result.errors['fp8'].values()):.2%}",
            f"{result.kept_bytes_per_element:.3f}",
            *(f"{ratio:.2f}x" for ratio in ratios(result).values()),
        )
    grid.add_section()
    for label, values in summary.items():
        grid.add_row(label, *[""] * len(plain), *(f"{values[name]:.2f}x" for name in names))
    return grid


def write_json(report: Report, path: Path) -> None:
    results = [
        result._asdict() | {"shape": result.shape._asdict(), "ratios": ratios(result)}
        for result in report.results
    ]
    output.write_json(path, FORMAT, VERSION, report.setup, results=results, summary=report.summary())


def write_plot(report: Report, path: Path) -> None:
    """The speed-ups of a whole training step, shape by shape."""
    means = report.summary()["geometric mean"]
    names = [name for name in _LABELS if name in means]
    figure = Figure(figsize=(11, 4.6), dpi=130, layout="constrained")
    panel = figure.subplots()
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        centres = [shape + (index - (len(names) - 1) / 2) * width for shape in range(len(report.results))]
        heights = [ratios(result)[name] for result in report.results]
        panel.bar(centres, heights, width, label=f"{_LABELS[name]}: {means[name]:.2f}x (geometric mean)")
    panel.axhline(1, color="black", linewidth=1)
    shapes = [", ".join(map(str, result.shape)) for result in report.results]
    panel.set_xticks(
        range(len(shapes)), shapes, rotation=50, ha="right", rotation_mode="anchor", fontsize="small"
    )
    panel.set(xlabel="M, N, K, groups", ylabel="speed over torch's bf16 grouped GEMM", axisbelow=True)
    panel.margins(x=0.01, y=0.15)
    panel.grid(axis="y", alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, ncols=len(names), loc="upper left")
    panel.set_title(f"Forward + backward, every cast included: {report.setup.caption()}", parse_math=False)
    output.write_plot(path, figure)
