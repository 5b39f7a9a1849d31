"""A whole benchmark: measure each shape, keep the files up to date, and print the table."""

from pathlib import Path

import torch

from narrowgauge.bench import output
from narrowgauge.bench.gemm import report
from narrowgauge.bench.gemm.cases import Shape
from narrowgauge.bench.gemm.measure import measure
from narrowgauge.bench.gemm.plot import draw
from narrowgauge.core.errors import UserError


def run(
    shapes: list[Shape],
    device: torch.device,
    *,
    rounds: int,
    with_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    output.check_files(json, plot)
    console = output.make_console()
    peers = output.installed_peers() if with_peers else []
    results = report.Report(output.Setup.of(device, rounds), [])
    console.print(results.setup.heading(), soft_wrap=True)
    for index, shape in enumerate(shapes, start=1):
        try:
            result = measure(shape, device, peers, rounds)
        except torch.OutOfMemoryError:
            raise UserError(
                f"{results.setup.card} has too little free memory for {shape}; choose others with --shape"
            ) from None
        results.results.append(result)
        console.print(
            f"[{index}/{len(shapes)}] {shape}: fp8 is {report.ratios(result)['fp8']:.2f}x torch's bf16"
        )
        # After every shape, so that an interrupted run keeps what it has measured.
        if json is not None:
            report.write_json(results, json)
    console.print(report.table(results))
    if plot is not None:
        draw(results, plot)
