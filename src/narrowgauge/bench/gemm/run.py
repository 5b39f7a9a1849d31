"""A whole benchmark: measure each shape, keep the files up to date, and print the table."""

from pathlib import Path

import torch

from narrowgauge.bench import output
from narrowgauge.bench.gemm import report
from narrowgauge.bench.gemm.cases import Shape
from narrowgauge.bench.gemm.measure import measure


def run(
    shapes: list[Shape],
    device: torch.device,
    *,
    rounds: int,
    with_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    console, setup = output.start(device, rounds, json, plot)
    peers = output.installed_peers() if with_peers else []
    results = report.Report(setup, [])
    for index, shape in enumerate(shapes, start=1):
        with output.explaining_out_of_memory(setup, shape):
            result = measure(shape, device, peers, rounds)
        results.results.append(result)
        console.print(
            f"[{index}/{len(shapes)}] {shape}: fp8 is {report.ratios(result)['fp8']:.2f}x torch's bf16"
        )
        # After every shape, so that an interrupted run keeps what it has measured.
        if json is not None:
            report.write_json(results, json)
    console.print(report.table(results))
    if plot is not None:
        report.write_plot(results, plot)
