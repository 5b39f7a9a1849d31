"""A whole benchmark: measure each shape, keep the files up to date, and print the table."""

from pathlib import Path

import torch
from rich.console import Console

from narrowgauge.bench.gemm import contenders, report
from narrowgauge.bench.gemm.cases import Shape
from narrowgauge.bench.gemm.measure import measure
from narrowgauge.bench.gemm.plot import check_format, draw
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.environment import device_name, versions
from narrowgauge.core.errors import UserError
from narrowgauge.core.files import check_writable


def run(
    shapes: list[Shape],
    device: torch.device,
    *,
    rounds: int,
    with_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    if plot is not None:
        check_format(plot)
    for path in filter(None, (json, plot)):
        check_writable(path)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    peers = contenders.installed_peers() if with_peers else []
    results = report.Report(device_name(device), choose_backend(device), versions(), rounds, [])
    console.print(results.heading(), soft_wrap=True)
    for index, shape in enumerate(shapes, start=1):
        try:
            result = measure(shape, device, peers, rounds)
        except torch.OutOfMemoryError:
            raise UserError(
                f"{results.card} has too little free memory for {shape}; choose others with --shape"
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
