"""LoRA on released checkpoints' formats: one layer, whole steps, and their memory."""

from collections.abc import Sequence
from pathlib import Path

import torch
from rich.table import Table

from narrowgauge.bench import output
from narrowgauge.bench.finetune import decoding, layer, steps
from narrowgauge.core.errors import UserError

FORMAT, VERSION = "narrowgauge.bench.finetune", 1
CASES = ("layer", *steps.CASES, "generate")


def check(cases: Sequence[str], folder: Path | None) -> None:
    for case in cases:
        if case not in CASES:
            raise UserError(f"--case must be one of {', '.join(CASES)}; got {case!r}")
    if folder is not None and not folder.is_dir():
        raise UserError(f"--folder must be a folder; got {str(folder)!r}")


def run(
    cases: Sequence[str],
    device: torch.device,
    *,
    rounds: int,
    folder: Path | None,
    json: Path | None,
    plot: Path | None,
) -> None:
    console, setup = output.start(device, rounds, json, plot)
    rows, results, decoded = [], [], []
    for case in dict.fromkeys(cases):
        with output.explaining_out_of_memory(setup, case, "choose others with --case"):
            if case == "layer":
                console.print(_layer_table(rows := layer.measure(device, rounds, folder)))
            elif case == "generate":
                console.print(_decoding_table(decoded := decoding.measure(device, rounds, folder)))
            else:
                results.append(steps.measure(case, device, rounds, folder))
                console.print(_steps_table(results[-1]))
        # After each case, since they take minutes and a later one may not fit.
        if json is not None:
            fields = {"layer": [row._asdict() for row in rows], "steps": [*map(_as_document, results)]}
            fields["generate"] = [row._asdict() for row in decoded]
            output.write_json(json, FORMAT, VERSION, setup, **fields)
    if plot is not None:
        ratios = {f"layer, {row.experts}, {row.tokens:,} tokens": row.speedup for row in rows}
        for result in results:
            for theirs, ours in zip(result.baseline, result.ours, strict=True):
                ratios[f"{result.case}, {ours.tokens:,} tokens"] = theirs.milliseconds / ours.milliseconds
        ratios |= {f"generate, {row.experts}": row.speedup for row in decoded}
        title = f"LoRA under PEFT: {setup.caption()}"
        output.write_plot(plot, output.draw_ratios(ratios, "speed over transformers' default experts", title))


def _as_document(result: steps.Result) -> dict[str, object]:
    timings = {key: [each._asdict() for each in getattr(result, key)] for key in ("baseline", "ours")}
    return result._asdict() | timings | {"whole": result.whole._asdict()}


def _layer_table(rows: list[layer.Row]) -> Table:
    table = output.make_table(["one layer", "tokens", "ms", "speed-up", "worst error"])
    for row in rows:
        figures = (f"{row.milliseconds:.2f}", f"{row.speedup:.2f}", f"{max(row.errors.values()):.2%}")
        table.add_row(row.experts, f"{row.tokens:,}", *figures)
    return table


def _decoding_table(rows: list[decoding.Row]) -> Table:
    table = output.make_table([f"generate, {decoding.LAYERS} layers", "ms a token", "speed-up"])
    for row in rows:
        table.add_row(row.experts, f"{row.milliseconds:.2f}", f"{row.speedup:.2f}")
    return table


def _steps_table(result: steps.Result) -> Table:
    table = output.make_table([result.case, "tokens", "layers", "ms", "peak, GiB", "speed-up"])

    def add(label: str, timing: steps.Timing, speedup: str = "") -> None:
        figures = (f"{timing.milliseconds:,.0f}", f"{timing.peak_bytes / 2**30:.1f}", speedup)
        table.add_row(label, f"{timing.tokens:,}", str(timing.layers), *figures)

    add("ours, one sequence", result.whole)
    for theirs, ours in zip(result.baseline, result.ours, strict=True):
        add(layer.BASELINE, theirs)
        add("ours", ours, f"{theirs.milliseconds / ours.milliseconds:.2f}")
    table.caption = f"Loaded in {result.load_seconds:.0f} s; {result.reserved_bytes / 2**30:.1f} GiB reserved"
    return table
