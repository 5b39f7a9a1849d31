"""A rank's life: it takes tasks from the supervisor until one goes wrong."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from narrowgauge.comm.control import member_of
from narrowgauge.core.backend import backend
from narrowgauge.suite import catalog, sources, utils
from narrowgauge.suite.contract import find_refusal
from narrowgauge.suite.judge import gloo, host_memory, timing
from narrowgauge.suite.judge.checking import Trial
from narrowgauge.suite.judge.messages import Failure, Fault, Findings, Status, Task, Topology
from narrowgauge.suite.judge.seat import Seat
from narrowgauge.suite.judge.usage import notice_peer_memory, watching_usage


def preload() -> None:
    """What every rank needs, done once before they are forked. It must not start CUDA."""
    sys.modules["utils"] = utils
    if _is_interpreting():
        from narrowgauge.runtime.compat.interpreter.repairs import repair

        repair()
        importlib.import_module("narrowgauge.fused.matmul_reduce.portable")


def serve(rank: int, ranks: int, placement: Topology, folder: Path, pipe: Connection) -> None:
    seat = Seat(rank, ranks, placement, folder, pipe)
    if placement == Topology.CPU:
        host_memory.install()
    if placement != Topology.OWN_GPUS:
        gloo.install()
    notice_peer_memory()
    while True:
        task = pipe.recv()
        answer: Findings | Fault
        try:
            with backend("triton") if _is_interpreting() else contextlib.nullcontext():
                answer = _judge(seat, task)
        except BaseException as error:
            answer = _describe(error, seat)
        # What C and CUDA code has printed.
        ctypes.CDLL(None).fflush(None)
        pipe.send(answer)


def _judge(seat: Seat, task: Task) -> Findings:
    seat.begin("the import of the problem", Status.BAD_PROBLEM)
    problem = catalog.problem(task.problem)
    if refusal := find_refusal(problem.rules, seat.ranks):
        return Findings(Fault(Status.REFUSED_RANKS, refusal))
    if seat.device.type == "cuda":
        seat.begin("its start", Status.SETUP_FAILED)
        # Or whatever the file allocates on "cuda" would land on the first GPU.
        torch.cuda.set_device(seat.device)
    seat.begin("the import of the solution")
    solution = _own_solution(problem) if task.solution is None else _load_solution(task.solution)
    seat.meet()
    seat.begin("the start of the process group", Status.SETUP_FAILED)
    seat.join_group()
    _forget_other_tasks(seat)
    # Its imports are not to count against the solution's deadline.
    with watching_usage():
        pass
    trial = Trial(seat, task, problem, solution)
    trial.check()
    if task.timing is not None and trial.findings.fault is None:
        timing.measure(trial, task.timing)
    return trial.findings


def _own_solution(problem: catalog.Problem) -> Callable[..., Any]:
    try:
        return problem.solution
    except AttributeError as error:
        raise Failure(Status.NO_SOLUTION, f"{error}; name a file with --solution") from None


def _load_solution(path: Path) -> Callable[..., Any]:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise Failure(Status.MISSING_FILE, f"cannot read {path}: {error.strerror}") from None
    code = sources.unfenced(text)
    try:
        sources.check_encoding(code, path)
    except ValueError as error:
        raise Failure(Status.SYNTAX_ERROR, str(error)) from None
    try:
        compile(code, str(path) if code == text else "the fenced code", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        detail = "".join(traceback.format_exception_only(error))
        raise Failure(Status.SYNTAX_ERROR, f"{path} does not parse: {error}", detail) from None
    sources.allow_imports_beside(path)
    # Triton reads a kernel's source from its file.
    runnable = path if code == text else Path(tempfile.mkdtemp(), path.name)
    if code != text:
        runnable.write_bytes(code)
    solution = getattr(sources.load(runnable), "solution", None)
    if not callable(solution):
        raise Failure(Status.NO_SOLUTION, f"{path} must define a function `solution`, and does not")
    return solution


def _forget_other_tasks(seat: Seat) -> None:
    member_of(None).max_tokens = None
    if seat.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def _describe(error: BaseException, seat: Seat) -> Fault:
    if isinstance(error, Failure):
        return Fault(error.status, f"rank {seat.rank}: {error}", seat.rank, error.detail)
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(__file__), sources.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)] or report.stack
    words = str(report).strip().partition("\n")[0][:300]
    message = f"rank {seat.rank} raised {type(error).__name__} in {seat.step.name}: {words}"
    if seat.has_lost_group:
        message = (
            f"rank {seat.rank}'s default process group was destroyed by the end of {seat.step.name}; "
            "the judge owns it, so remove the call of destroy_process_group()"
        )
    elif words.endswith("cannot contain null bytes"):
        message = f"rank {seat.rank}: in {seat.step.name}, an imported file {sources.WIDE_ENCODING}"
    return Fault(seat.step.blame, message.removesuffix(": "), seat.rank, "".join(report.format()))


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
