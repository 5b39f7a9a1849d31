"""Loss curves, of one run or of several side by side."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from narrowgauge.core.files import replacing
from narrowgauge.train.folder import METRICS
from narrowgauge.train.metrics import Metrics, read_metrics

__all__ = ["plot_runs"]

_CURVE_POINTS = 100


def plot_runs(folders: Iterable[str | os.PathLike[str]], file: str | os.PathLike[str]) -> None:
    """Draw the runs in `folders` into `file`, in the format of its suffix.

    With several runs, a second panel shows how far each one's validation loss is from the first's.
    """
    paths, target = [Path(folder) for folder in folders], Path(file)
    if not paths:
        raise ValueError("folders must name at least one run; got none")
    runs = [read_metrics(path / METRICS) for path in paths]
    labels = [run.settings.label for run in runs]
    if len(set(labels)) < len(labels):
        labels = [f"{label} in {path.name!a}" for label, path in zip(labels, paths, strict=True)]

    figure = Figure(figsize=(11 if len(runs) > 1 else 7, 4.2), dpi=130, layout="constrained")
    panels = figure.subplots(1, min(len(runs), 2), squeeze=False)[0]
    _draw_losses(panels[0], runs, labels)
    if len(runs) > 1:
        _draw_gaps(panels[1], runs, labels)
    for panel in panels:
        panel.set_xlabel("step")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if panel.get_legend_handles_labels()[1]:
            for text in panel.legend(frameon=False).get_texts():
                text.set_parse_math(False)
    setups = dict.fromkeys(f"{run.settings.preset} preset, {run.device_name}" for run in runs)
    figure.suptitle("; ".join(setups), parse_math=False)
    with replacing(target) as partial:
        figure.savefig(partial, format=target.suffix[1:] or "png")


def _draw_losses(panel: Axes, runs: list[Metrics], labels: list[str]) -> None:
    panel.set_title("Validation loss (dots) and training loss (faint)", fontsize="medium")
    panel.set_ylabel("nats per byte")
    for index, (run, label) in enumerate(zip(runs, labels, strict=True)):
        if run.loss:
            spans = np.array_split(np.arange(run.steps_taken), min(_CURVE_POINTS, run.steps_taken))
            loss = np.array(run.loss)
            steps, means = [span.mean() + 1 for span in spans], [loss[span].mean() for span in spans]
            panel.plot(steps, means, color=f"C{index}", alpha=0.35, linewidth=1)
        _draw_series(panel, run.validation_loss, index, label, "{:.4f}")


def _draw_gaps(panel: Axes, runs: list[Metrics], labels: list[str]) -> None:
    panel.set_title(
        f"Validation loss relative to {labels[0]} (band: ±1%)", fontsize="medium", parse_math=False
    )
    panel.axhspan(-0.01, 0.01, color="C0", alpha=0.15, linewidth=0)
    panel.axhline(0, color="C0", linewidth=1)
    panel.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    baseline = dict(runs[0].validation_loss)
    for index, run in enumerate(runs[1:], start=1):
        gaps = [(step, loss / baseline[step] - 1) for step, loss in run.validation_loss if baseline.get(step)]
        _draw_series(panel, gaps, index, labels[index], "{:+.2%}")


def _draw_series(panel: Axes, points: list[tuple[int, float]], index: int, label: str, style: str) -> None:
    if points:
        steps, values = zip(*points, strict=True)
        legend = f"{label}: {style.format(values[-1])}"
        panel.plot(steps, values, color=f"C{index}", marker="o", markersize=4, linewidth=1.3, label=legend)
