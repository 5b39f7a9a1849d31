"""An outcome as JSON and as text."""

import json
import statistics
import textwrap
from pathlib import Path
from typing import Any

from narrowgauge.core.environment import versions
from narrowgauge.core.errors import printable
from narrowgauge.core.files import replacing
from narrowgauge.suite.catalog import FAMILIES, OTHERS, Entry
from narrowgauge.suite.judge.messages import Findings, Outcome, Status, Task, Topology

Report = dict[str, Any]

_VERSION = 1
_PLACES = {
    Topology.CPU: "on the CPU",
    Topology.OWN_GPUS: "with a GPU each",
    Topology.SHARED_GPU: "sharing one GPU",
}


def make_report(entry: Entry | str, task: Task | None, outcome: Outcome) -> Report:
    """`entry` is the name that was asked for, if there is no such problem."""
    fault, findings = outcome.fault, outcome.findings
    wires = {each.wire for each in findings} or {"unobserved"}
    return {
        "problem": entry.number if isinstance(entry, Entry) else None,
        "name": entry.name if isinstance(entry, Entry) else entry,
        "family": entry.family if isinstance(entry, Entry) else None,
        "solution": task and task.solution and str(task.solution),
        **{name: task and getattr(task, name) for name in ("ranks", "placement", "size", "seed")},
        "device": findings[0].device if findings else None,
        "status": outcome.status,
        "rank": fault and fault.rank,
        "message": fault.message if fault else "",
        "detail": fault.detail if fault else "",
        "lenient": bool(task and task.is_lenient),
        "waived": {each.status: each.message for each in findings[0].waived} if findings else {},
        "error_share": None if fault else max(each.error for each in findings),
        "library_collectives": sorted({name for each in findings for name in each.library_collectives}),
        "kernels": sorted({name for each in findings for name in each.kernels}),
        "wire": wires.pop() if len(wires) == 1 else "partly unobserved",
        "wire_bytes": _most([each.wire_bytes for each in findings]),
        "wire_limit": _most([each.wire_limit for each in findings]),
        "output": {str(rank): text for rank, text in outcome.output.items()},
        "seconds": round(outcome.seconds, 3),
        **({} if task is None or task.timing is None else _speed(findings)),
    }


def describe(report: Report) -> str:
    title = report["name"] if report["problem"] is None else f"{report['problem']} {report['name']}"
    heading = f"{printable(title)}: {report['status']}"
    if report["ranks"] is not None:
        ranks = _describe_ranks(report["ranks"], report["placement"])
        size = report["size"] + (", lenient" if report["lenient"] else "")
        heading += f" ({ranks}, {size}, seed {report['seed']}, {report['seconds']:.1f} s)"
    lines = [report["message"], textwrap.indent(report["detail"], "  ")]
    lines += [f"waived, {status}: {printable(message)}" for status, message in report["waived"].items()]
    if report["status"] == Status.PASSED:
        lines += [
            f"largest error: {report['error_share']:.0%} of what is allowed",
            f"library collectives: {', '.join(report['library_collectives']) or 'none'}",
            f"wire bytes: {_describe_wire(report)}",
            *(_describe_speed(report) if "timing" in report else []),
        ]
    for rank, text in report["output"].items():
        lines += [f"rank {rank} printed:", textwrap.indent(text, "  | ", lambda _: True)]
    return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines if line)])


def summarize(reports: list[Report]) -> str:
    failed = [str(each["problem"] or each["name"]) for each in reports if each["status"] != Status.PASSED]
    text = f"{len(reports) - len(failed)} of {len(reports)} passed"
    if failed:
        text += f"; not {', '.join(map(printable, failed))}"
    if (mean := geometric_mean(reports)) is not None:
        text += f"\ngeometric mean of {len(_speedups(reports))} speed-ups: {mean:.2f}x"
    return text


def scoreboard(reports: list[Report]) -> str:
    """A line for each family."""
    lines, width = [], max(map(len, FAMILIES))
    for family in (*FAMILIES, OTHERS):
        if own := [report for report in reports if (report["family"] or OTHERS) == family]:
            lines.append(f"{family:{width}}  {'; '.join(summarize(own).splitlines())}")
    return "\n".join(lines)


def geometric_mean(reports: list[Report]) -> float | None:
    speedups = _speedups(reports)
    return statistics.geometric_mean(speedups) if speedups else None


def write_json(path: Path, command: str, reports: list[Report], **fields: Any) -> None:
    document = {"format": f"narrowgauge.suite.{command}", "version": _VERSION, "versions": versions()}
    with replacing(path) as partial:
        partial.write_text(json.dumps(document | fields | {"results": reports}, indent=1) + "\n", "utf-8")


def _speedups(reports: list[Report]) -> list[float]:
    return [report["speedup"] for report in reports if report.get("speedup")]


def _most(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _speed(findings: list[Findings]) -> Report:
    timings = [each.timing for each in findings if each.timing is not None]
    if not timings:
        return {"timing": None, "speedup": None}
    first = timings[0]
    if "ms" not in first["solution"]:
        # The ranks shared a GPU, so each has only its own kernels' times.
        by_rank = {
            name: {key: [timing[name][key] for timing in timings] for key in first[name]} for name in first
        }
        return {"timing": by_rank, "speedup": None}
    ratios = [a / b for a, b in zip(first["reference"]["ms"], first["solution"]["ms"], strict=True)]
    return {
        "timing": first,
        "speedup": statistics.median(ratios),
        "speedup_range": [min(ratios), max(ratios)],
    }


def _describe_ranks(ranks: int, placement: Topology) -> str:
    if ranks == 1:
        return "1 rank on the CPU" if placement == Topology.CPU else "1 rank on a GPU"
    return f"{ranks} ranks {_PLACES[placement]}"


def _describe_wire(report: Report) -> str:
    size, limit = report["wire_bytes"], report["wire_limit"]
    text = "unobserved" if size is None else f"{size:,} a rank and call"
    if report["wire"] == "partly unobserved":
        text = f"partly unobserved; at least {text}"
    if limit is not None:
        text += f" (the limit is {limit:,}{'' if report['wire'] == 'observed' else ', and is not verified'})"
    return text


def _describe_speed(report: Report) -> list[str]:
    if report["timing"] is None:
        return ["no speed-up: on the CPU, kernels run in an interpreter"]
    lines = []
    for name, figures in report["timing"].items():
        if "ms" in figures:
            times, peak = figures["ms"], figures["peak_bytes"]
            line = f"{name}: {statistics.median(times):.4g} ms ({min(times):.4g} to {max(times):.4g})"
            if statistics.median(times) > 1.1 * statistics.median(figures["stream_ms"]) + 0.02:
                line += f", of which {statistics.median(figures['stream_ms']):.4g} on the calling stream"
            lines.append(line + ("" if peak is None else f", peak memory {peak / 2**20:.1f} MiB"))
            continue
        for rank, (ms, count) in enumerate(zip(figures["kernel_ms"], figures["launches"], strict=True)):
            seen = "the profiler saw nothing" if ms is None else f"{ms:.4g} ms in {count:.3g} launches"
            lines.append(f"{name}, rank {rank}: {seen}")
    if report["speedup"] is None:
        return [*lines, "no speed-up: the ranks share a GPU, and kernel times include waits for each other"]
    least, most = report["speedup_range"]
    return [*lines, f"speed-up: {report['speedup']:.2f}x ({least:.2f} to {most:.2f})"]
