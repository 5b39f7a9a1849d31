"""The speed-ups of a whole training step, drawn shape by shape."""

from pathlib import Path

from matplotlib.figure import Figure

from narrowgauge.bench import output
from narrowgauge.bench.gemm.report import Report, ratios

_LABELS = {"fp8": "fp8", "mxfp8": "mxfp8", "bf16": "bf16", "torchao": "torchao FP8 rowwise"}


def draw(report: Report, path: Path) -> None:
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
