"""What every benchmark's output shares: the set-up that it names, its console, and its files."""

import contextlib
import importlib.util
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.environment import device_name, versions
from narrowgauge.core.errors import UserError
from narrowgauge.core.files import check_writable, replacing

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PEERS = {"deepgemm": "deep_gemm", "torchao": "torchao", "emerging": "emerging_optimizers"}


class Setup(NamedTuple):
    card: str
    backend: str
    versions: dict[str, str]
    rounds: int

    @classmethod
    def of(cls, device: torch.device, rounds: int) -> "Setup":
        return cls(device_name(device), choose_backend(device), versions(), rounds)

    def heading(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.card}, {self.backend} back end; {software}"

    def caption(self) -> str:
        names = [name for name in ("torch", "triton") if name in self.versions]
        return ", ".join([self.card, *(f"{name} {self.versions[name]}" for name in names)])


def installed_peers() -> list[str]:
    return [peer for peer, module in _PEERS.items() if importlib.util.find_spec(module) is not None]


def start(
    device: torch.device, rounds: int, json: Path | None, plot: Path | None, *, quiet: bool = False
) -> tuple[Console, Setup]:
    """Refuse files that cannot be written before anything is measured, and print the heading."""
    if not quiet:
        _check_files(json, plot)
    console, setup = _make_console(), Setup.of(device, rounds)
    console.quiet = quiet
    console.print(setup.heading(), soft_wrap=True)
    return console, setup


@contextlib.contextmanager
def explaining_out_of_memory(
    setup: Setup, shape: object, advice: str = "choose others with --shape"
) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"{setup.card} has too little free memory for {shape}; {advice}") from None


def _check_files(json: Path | None, plot: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in _PLOT_FORMATS:
        raise UserError(f"--plot must end in {', '.join(_PLOT_FORMATS)}; got {plot.name!r}")
    for path in filter(None, (json, plot)):
        check_writable(path)


def _make_console() -> Console:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def make_table(headers: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def draw_ratios(ratios: Mapping[str, float], meaning: str, title: str, grey: Collection[str] = ()) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.25 * len(ratios)), dpi=130, layout="constrained")
    panel = figure.subplots()
    bars = panel.barh(
        list(ratios), list(ratios.values()), color=["C7" if name in grey else "C0" for name in ratios]
    )
    panel.bar_label(bars, fmt="%.2f", padding=3)
    panel.axvline(1, color="black", linewidth=1)
    panel.invert_yaxis()
    panel.set_xlabel(meaning)
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    return figure


def write_json(path: Path, format: str, version: int, setup: Setup, **fields: Any) -> None:
    document = {"format": format, "version": version, **setup._asdict(), **fields}
    with replacing(path) as partial:
        partial.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def write_plot(path: Path, figure: Figure) -> None:
    with replacing(path) as partial:
        figure.savefig(partial)
