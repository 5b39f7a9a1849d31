"""A whole benchmark of the casts: check each, time them all, and report."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from narrowgauge.bench import output, timing
from narrowgauge.bench.quant import contenders
from narrowgauge.core.backend import backend
from narrowgauge.core.errors import UserError
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.quantized import Quantized

FORMAT, VERSION = "narrowgauge.bench.quant", 1
# On Gaussian data, by the elements in a byte.
_PEER_TOLERANCE = {1: 0.03, 2: 0.11}


class Result(NamedTuple):
    name: str
    milliseconds: float
    gigabytes_per_second: float
    share_of_copy: float


def parse_shape(text: str) -> tuple[int, int]:
    try:
        rows, columns = map(int, text.split(","))
    except ValueError:
        raise UserError(f"a shape is two whole numbers, M,K; got {text!r}") from None
    if min(rows, columns) < 1 or (rows | columns) % 32 or max(rows, columns) > 2**29:
        raise UserError(f"M and K must be multiples of 32, from 32 to 2^29; got {text!r}")
    return rows, columns


def run(
    shape: tuple[int, int],
    device: torch.device,
    *,
    rounds: int,
    with_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    console, setup = output.start(device, rounds, json, plot)
    with output.explaining_out_of_memory(setup, shape, "choose another --shape"):
        results = _measure(shape, device, rounds, with_peers and "torchao" in output.installed_peers())
    table = output.make_table([f"{shape[0]} x {shape[1]}, bf16", "microseconds", "GB/s", "share of copy"])
    for name, milliseconds, speed, share in results:
        table.add_row(name, f"{1000 * milliseconds:.1f}", f"{speed:,.0f}", f"{share:.1%}")
    console.print(table)
    if json is not None:
        output.write_json(json, FORMAT, VERSION, setup, shape=shape, results=[r._asdict() for r in results])
    if plot is not None:
        output.write_plot(plot, _draw(results, f"Casts of {shape[0]} x {shape[1]}: {setup.caption()}"))


def _measure(shape: tuple[int, int], device: torch.device, rounds: int, with_torchao: bool) -> list[Result]:
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
    entrants = [*contenders.ours(x), *(contenders.torchao(x) if with_torchao else ())]
    for entrant in entrants:
        if not _is_right(entrant, x):
            raise UserError(f"{entrant.name} gives a wrong result, so it is not timed")
    copy = torch.empty_like(x)
    times = timing.alternate({"copy": lambda: copy.copy_(x)} | {e.name: e.call for e in entrants}, rounds)
    moved = {"copy": 2.0 * x.nbytes} | {entrant.name: entrant.bytes_moved(x) for entrant in entrants}
    speeds = {name: moved[name] / times[name] / 1e6 for name in times}
    return [Result(name, times[name], speeds[name], speeds[name] / speeds["copy"]) for name in times]


def _is_right(entrant: contenders.Contender, x: torch.Tensor) -> bool:
    got = entrant.call()
    if entrant.wrap is not None:
        error = (entrant.wrap(got).dequantize() - x).norm() / x.float().norm()
        return bool(error <= _PEER_TOLERANCE[FORMATS[entrant.format].element.per_byte])
    with backend("reference"):
        return all(map(torch.equal, _bytes_of(got), _bytes_of(entrant.call())))


def _bytes_of(result: Any) -> list[torch.Tensor]:
    parts = [result.data, result.scale, result.decode_scale] if isinstance(result, Quantized) else result
    return [part.view(torch.uint8) if part.itemsize == 1 else part for part in parts if part is not None]


def _draw(results: list[Result], title: str) -> Figure:
    figure = Figure(figsize=(9, 5), dpi=130, layout="constrained")
    panel = figure.subplots()
    names, shares = [r.name for r in results[1:]], [r.share_of_copy for r in results[1:]]
    bars = panel.barh(names, shares, color=["C7" if name.startswith("torchao") else "C0" for name in names])
    panel.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    panel.invert_yaxis()
    panel.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    panel.set_xlabel("share of a copy's bandwidth")
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    return figure
