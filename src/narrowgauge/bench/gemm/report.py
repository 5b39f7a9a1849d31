"""Results as ratios, as a table and as JSON."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.table import Table

from narrowgauge.bench.gemm.measure import Result
from narrowgauge.core.files import replacing

FORMAT, VERSION = "narrowgauge.bench.gemm", 1

# Each ratio is the baseline's time over the contender's.
BASELINES = {
    "fp8": "torch bf16",
    "bf16": "torch bf16",
    "torchao": "torch bf16",
    "forward": "DeepGEMM forward",
    "wgrad": "DeepGEMM wgrad",
    "cast x": "copy x",
    "cast grad": "copy grad",
}


class Report(NamedTuple):
    card: str
    backend: str
    versions: dict[str, str]
    rounds: int
    results: list[Result]

    def heading(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.card}, {self.backend} back end; {software}"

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
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in ["M, N, K, G", *plain, *(f"{name} vs\n{BASELINES[name].split()[0]}" for name in names)]:
        grid.add_column(header, justify="right", overflow="fold")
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
    document = {
        "format": FORMAT,
        "version": VERSION,
        **report._asdict(),
        "results": results,
        "summary": report.summary(),
    }
    with replacing(path) as partial:
        partial.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
