"""`narrowgauge suite`."""

import contextlib
import enum
import functools
import math
import signal
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowgauge.cli.terminal import finishing, outliving_terminal
from narrowgauge.core.errors import UserError, printable
from narrowgauge.core.files import check_writable, explaining_failure
from narrowgauge.suite import catalog, prompts, reporting, solving
from narrowgauge.suite.contract import MOST_RANKS, find_refusal
from narrowgauge.suite.judge.client import DEFAULT_TIMEOUT, Judge
from narrowgauge.suite.judge.messages import Fault, Outcome, Status, Timing

app = typer.Typer(help="Multi-GPU kernel problems, and their judge.", no_args_is_help=True)


class Size(enum.StrEnum):
    tiny = enum.auto()
    realistic = enum.auto()


class Device(enum.StrEnum):
    auto = enum.auto()
    cpu = enum.auto()
    cuda = enum.auto()


class Language(enum.StrEnum):
    triton = enum.auto()
    cuda = enum.auto()


def _seconds(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"must be a positive number of seconds; got {value}")
    return value


ProblemArgument = Annotated[
    str, typer.Argument(metavar="N", help="A problem's number, or the path of its file.")
]
ProblemsArgument = Annotated[
    list[str], typer.Argument(metavar="N...", help="Numbers, paths of problems' files, or 'all'.")
]
SolutionOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="It defines `solution`.", show_default="ours"),
]
RanksOption = Annotated[
    int, typer.Option(min=1, max=MOST_RANKS, help="Processes. With too few GPUs, they share the first.")
]
SizeOption = Annotated[Size, typer.Option(help="Of the inputs.")]
SeedOption = Annotated[int | None, typer.Option(min=0, help="To repeat a run.", show_default="a fresh one")]
TimeoutOption = Annotated[
    float, typer.Option(callback=_seconds, help="Seconds for the import, and for each call.")
]
DeviceOption = Annotated[Device, typer.Option(help="On the CPU, kernels run in Triton's interpreter.")]
JsonOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the reports here.")]
LenientOption = Annotated[
    bool,
    typer.Option(
        "--lenient",
        help="As ParallelKernelBench: align sizes, and allow changed inputs and reused result buffers.",
    ),
]
LanguageOption = Annotated[Language, typer.Option(help="Of the kernels to ask for.")]


@app.command("list")
def list_problems() -> None:
    """Every problem's number, name and first words, by family."""
    problems = {number: catalog.problem(number) for number in catalog.own_files()}
    width = max(len(problem.name) for problem in problems.values())
    others = [number for number in problems if catalog.find(number).family == catalog.OTHERS]
    for family, numbers in (catalog.FAMILIES | ({catalog.OTHERS: others} if others else {})).items():
        print(family)
        for problem in map(problems.__getitem__, numbers):
            summary = textwrap.shorten(
                problem.statement.strip().partition("\n\n")[0], 110, placeholder=" ..."
            )
            print(f"{problem.number:3}  {problem.name:{width}}  {summary}")


@app.command()
def show(problem: ProblemArgument) -> None:
    """A problem's file: its statement, reference, inputs and rules."""
    for path, text in prompts.read_sources(_load(problem)[0]).items():
        _print_lines(f"# {path.name}\n{text}")


@app.command()
def check(
    problems: ProblemsArgument,
    solution: SolutionOption = None,
    ranks: RanksOption = 2,
    size: SizeOption = Size.tiny,
    seed: SeedOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    device: DeviceOption = Device.auto,
    json: JsonOption = None,
    lenient: LenientOption = False,
) -> None:
    """Judge a solution. It runs with your rights: there is no sandbox."""
    options = {"ranks": ranks, "size": size.value, "seed": seed, "timeout": timeout, "lenient": lenient}
    _judge_and_exit("check", problems, solution, device, json, options)


@app.command()
def bench(
    problems: ProblemsArgument,
    solution: SolutionOption = None,
    ranks: RanksOption = 2,
    size: SizeOption = Size.realistic,
    rounds: Annotated[int, typer.Option(min=1, help="Alternating rounds.")] = Timing().rounds,
    seconds: Annotated[
        float, typer.Option(callback=_seconds, help="Of timing, for each contender.")
    ] = Timing().seconds,
    seed: SeedOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    device: DeviceOption = Device.auto,
    json: JsonOption = None,
    lenient: LenientOption = False,
) -> None:
    """Judge a solution and, if it is right, time it beside the reference."""
    options = {"ranks": ranks, "size": size.value, "seed": seed, "timeout": timeout, "lenient": lenient}
    _judge_and_exit("bench", problems, solution, device, json, options | {"timing": Timing(rounds, seconds)})


@app.command()
def prompt(
    problem: ProblemArgument,
    language: LanguageOption = Language.triton,
    ranks: RanksOption = 2,
    size: SizeOption = Size.realistic,
) -> None:
    """The task, in words for a model."""
    entry, loaded = _load(problem)
    if refusal := find_refusal(loaded.rules, ranks):
        raise UserError(refusal)
    _print_lines(prompts.make_prompt(entry, loaded.statement, language, ranks, size))


@app.command()
def solve(
    problem: ProblemArgument,
    generator: Annotated[
        str, typer.Option(metavar="COMMAND", help="A shell command that reads the task and prints a file.")
    ],
    rounds: Annotated[int, typer.Option(min=1, help="The most answers to ask for.")] = 3,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the answers are kept.")] = Path("answers"),
    generator_timeout: Annotated[float, typer.Option(callback=_seconds, help="Seconds an answer.")] = 1800,
    language: LanguageOption = Language.triton,
    ranks: RanksOption = 2,
    size: SizeOption = Size.tiny,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    device: DeviceOption = Device.auto,
    json: JsonOption = None,
) -> None:
    """Ask a command for a solution until one passes. Its answers run with your rights, unread."""
    entry, loaded = _load(problem)
    if refusal := find_refusal(loaded.rules, ranks):
        report = reporting.make_report(entry, None, Outcome(Fault(Status.REFUSED_RANKS, refusal)))
        _print_each("solve", [report], json)
        raise typer.Exit(1)
    with explaining_failure(out):
        out.mkdir(parents=True, exist_ok=True)
    stem = out / f"{entry.number}_{entry.name}_{language}"
    check_writable(stem)
    text = prompts.make_prompt(entry, loaded.statement, language, ranks, size)
    generate = functools.partial(solving.run_generator, generator, generator_timeout)
    with outliving_terminal(), _judge(device) as judge:

        def try_answer(path: Path) -> reporting.Report:
            print(f"judging {printable(str(path))}", flush=True)
            task = judge.task(entry.path, path, ranks=ranks, size=size.value, timeout=timeout)
            return reporting.make_report(entry, task, judge.run(task))

        reports = _print_each("solve", solving.solve(entry, text, generate, try_answer, stem, rounds), json)
    raise typer.Exit(int(reports[-1]["status"] != Status.PASSED))


@contextlib.contextmanager
def _judge(device: Device) -> Iterator[Judge]:
    """These signals unwind as Ctrl-C does, so that every process is gone before this one is."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            # Under nohup, a hang-up stays ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, previous)
        yield stack.enter_context(Judge(device))


def _load(name: str) -> tuple[catalog.Entry, catalog.Problem]:
    try:
        entry = catalog.find(name)
    except ValueError as error:
        raise UserError(str(error)) from None
    try:
        return entry, catalog.problem(entry.path)
    except Exception as error:
        raise UserError(f"cannot load {entry.path}: {type(error).__name__}: {error}") from None


def _judge_and_exit(
    command: str,
    names: list[str],
    solution: Path | None,
    device: Device,
    json: Path | None,
    options: dict[str, Any],
) -> None:
    """`options` are those of `Judge.task`."""
    with finishing(json), _judge(device) as judge:
        reports = _print_each(command, _run_all(judge, names, solution, options), json)
        if "all" in names:
            print(reporting.scoreboard(reports))
        if len(reports) > 1:
            print(reporting.summarize(reports))
    raise typer.Exit(int(any(report["status"] != Status.PASSED for report in reports)))


def _run_all(
    judge: Judge, names: list[str], solution: Path | None, options: dict[str, Any]
) -> Iterator[reporting.Report]:
    names = [str(each) for name in names for each in (catalog.own_files() if name == "all" else [name])]
    if solution is not None and len(names) > 1:
        raise UserError(f"--solution needs one problem; got {len(names)}")
    for name in names:
        try:
            entry = catalog.find(name)
        except ValueError as error:
            yield reporting.make_report(name, None, Outcome(Fault(Status.UNKNOWN_PROBLEM, str(error))))
        else:
            task = judge.task(entry.path, solution, **options)
            yield reporting.make_report(entry, task, judge.run(task))


def _print_each(
    command: str, coming: Iterable[reporting.Report], json: Path | None
) -> list[reporting.Report]:
    """The file is written anew with each report, so an interrupted run keeps what it had."""
    if json is not None:
        check_writable(json)
    reports = []
    for report in coming:
        reports.append(report)
        if json is not None:
            mean = {"geometric_mean": reporting.geometric_mean(reports)} if command == "bench" else {}
            reporting.write_json(json, command, reports, **mean)
        _print_lines(reporting.describe(report))
    return reports


def _print_lines(text: str) -> None:
    shown = "\n".join(map(printable, text.expandtabs().split("\n")))
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)
