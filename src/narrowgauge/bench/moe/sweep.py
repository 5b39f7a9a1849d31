"""`narrowgauge bench moe --sweep`: the experts alone, from one token to a large batch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from rich.table import Table
from torch import Tensor

from narrowgauge import moe
from narrowgauge.bench import output, timing
from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.moe.cases import Case, Shape
from narrowgauge.bench.moe.families import loop_over_experts
from narrowgauge.quant import quantize

FORMAT, VERSION = "narrowgauge.bench.sweep", 1
TOKENS = tuple(4**power for power in range(9))
BASELINE, TRAINING, FORWARD = "transformers", "forward and backward", "forward"
# Enough routings that one's weights have left L2 before the next meets them.
_ROUTINGS = 8
# `batched_mm` copies a matrix for each slot.
_MOST_BATCHED_TOKENS = 16
_TOLERANCE = 0.09


class Row(NamedTuple):
    job: str
    tokens: int
    experts: str
    kernel_milliseconds: float
    error: float  # of the output


class _Entrant(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    weights: list[Any]  # Tensors, or Quantized


def run(shape: Shape, device: torch.device, *, json: Path | None, plot: Path | None) -> None:
    console, setup = output.start(device, 1, json, plot)
    with output.explaining_out_of_memory(setup, shape):
        rows = measure(shape, device)
    for job in (TRAINING, FORWARD):
        console.print(_table(job, [row for row in rows if row.job == job]))
    if json is not None:
        output.write_json(
            json, FORMAT, VERSION, setup, shape=shape._asdict(), rows=[r._asdict() for r in rows]
        )
    if plot is not None:
        output.write_plot(plot, draw(rows, f"The experts of {shape.name}, in kernel time: {setup.caption()}"))


def measure(shape: Shape, device: torch.device) -> list[Row]:
    entrants, rows = _entrants(Case.draw(shape._replace(T=1), device).block.experts), []
    for tokens in TOKENS:
        batches = [_draw_batch(shape, tokens, device) for _ in range(_ROUTINGS if tokens <= 256 else 2)]
        for name, entrant in entrants.items():
            if name.endswith("batched_mm") and tokens > _MOST_BATCHED_TOKENS:
                continue
            error = _check(name, entrant, *batches[0])
            jobs: dict[str, Callable[..., object]] = {FORWARD: torch.no_grad()(entrant.forward)}
            if torch.is_tensor(entrant.weights[0]):
                jobs[TRAINING] = functools.partial(_train, entrant)
            for job, step in jobs.items():
                calls = [functools.partial(step, *batch) for batch in batches]
                for call in calls[:2]:
                    call()
                rows.append(Row(job, tokens, name, timing.time_kernels(calls), error))
    return rows


def _entrants(experts: Any) -> dict[str, _Entrant]:
    weights = [experts.gate_up_proj, experts.down_proj]

    def theirs(implementation: str, *batch: Tensor) -> Tensor:
        experts.config._experts_implementation = implementation
        return experts(*batch)

    def ours(own: list[Any], recipe: str) -> _Entrant:
        return _Entrant(lambda x, ids, routing: moe.experts(x, ids, routing, *own, recipe=recipe), own)

    entrants = {
        f"{BASELINE}, {name}": _Entrant(functools.partial(theirs, name), weights)
        for name in ("grouped_mm", "batched_mm")
    }
    entrants |= {recipe: ours(weights, recipe) for recipe in ("bf16", "fp8", "auto")}
    for name, format in (("FP8", "fp8_128x128"), ("NVFP4", "nvfp4")):
        entrants[f"auto, frozen {name}"] = ours([quantize(w.detach(), format) for w in weights], "auto")
    return entrants


def _draw_batch(shape: Shape, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    routing, ids = torch.randn(tokens, shape.E, device=device).softmax(1).topk(shape.k)
    return torch.randn(tokens, shape.H, dtype=torch.bfloat16, device=device), ids, routing.bfloat16()


def _train(entrant: _Entrant, x: Tensor, ids: Tensor, routing: Tensor) -> None:
    leaves = [x.detach().requires_grad_(), routing.detach().requires_grad_()]
    torch.autograd.grad(entrant.forward(leaves[0], ids, leaves[1]), leaves + entrant.weights, x)


@torch.no_grad()
def _check(name: str, entrant: _Entrant, x: Tensor, ids: Tensor, routing: Tensor) -> float:
    """The last tokens' outputs. `bench moe` checks the gradients."""
    used, local = ids[-4:].unique(return_inverse=True)
    gate_up, down = [(w if torch.is_tensor(w) else w.dequantize())[used].double() for w in entrant.weights]
    exact = loop_over_experts(x[-4:].double(), local, routing[-4:].double(), gate_up, down, moe.Activation())
    return check_errors(name, {"out": entrant.forward(x, ids, routing)[-4:]}, {"out": exact}, _TOLERANCE)[
        "out"
    ]


def _speedups(rows: list[Row]) -> dict[str, dict[int, float]]:
    """Over transformers' quickest, by contender and tokens."""
    theirs = sorted(
        (row for row in rows if row.experts.startswith(BASELINE)), key=lambda row: row.kernel_milliseconds
    )
    best = {row.tokens: row.kernel_milliseconds for row in reversed(theirs)}
    speedups: dict[str, dict[int, float]] = {}
    for row in rows:
        if row not in theirs:
            speedups.setdefault(row.experts, {})[row.tokens] = best[row.tokens] / row.kernel_milliseconds
    return speedups


def _table(job: str, rows: list[Row]) -> Table:
    speedups = _speedups(rows)
    table = output.make_table([f"{job}: tokens", "transformers' best, ms", *speedups])
    for tokens in TOKENS:
        best = min(r.kernel_milliseconds for r in rows if r.tokens == tokens and r.experts not in speedups)
        table.add_row(f"{tokens:,}", f"{best:.3f}", *(f"{own[tokens]:.2f}x" for own in speedups.values()))
    return table


def draw(rows: list[Row], title: str) -> Figure:
    figure = Figure(figsize=(10, 3.8), dpi=130, layout="constrained")
    for panel, job in zip(figure.subplots(1, 2, sharey=True), (TRAINING, FORWARD), strict=True):
        for name, own in _speedups([row for row in rows if row.job == job]).items():
            panel.plot(list(own), list(own.values()), marker="o", markersize=3, label=name)
        panel.axhline(1, color="black", linewidth=1)
        panel.set(title=job, xlabel="tokens", xscale="log", ylabel="speed over transformers' best")
        panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, fontsize="small")
    figure.suptitle(title, parse_math=False)
    return figure
