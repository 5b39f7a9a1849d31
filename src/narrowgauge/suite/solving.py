"""Asking any command for a solution, and telling it what was wrong."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from narrowgauge.core.files import explaining_failure
from narrowgauge.suite import reporting, sources
from narrowgauge.suite.catalog import Entry
from narrowgauge.suite.judge.capture import Capture
from narrowgauge.suite.judge.messages import Failure, Fault, Outcome, Status
from narrowgauge.suite.prompts import fenced

_MOST_BYTES = 2**22
# Another answer would not help.
_FINAL = (Status.PASSED, Status.BAD_PROBLEM, Status.REFUSED_RANKS, Status.SETUP_FAILED)


def solve(
    entry: Entry,
    prompt: str,
    generate: Callable[[str], bytes],
    judge: Callable[[Path], reporting.Report],
    stem: Path,
    rounds: int,
) -> Iterator[reporting.Report]:
    """Each round's report. Its answer is kept beside `stem`, under a number that no earlier one has."""
    feedback = ""
    for _ in range(rounds):
        try:
            code = sources.unfenced(generate(prompt + feedback))
        except Failure as failure:
            fault = Fault(failure.status, str(failure), None, failure.detail)
            yield reporting.make_report(entry, None, Outcome(fault))
            return
        report = judge(_keep(code, stem))
        yield report
        if report["status"] in _FINAL:
            return
        feedback = (
            f"\n## Your last answer\n\n{fenced(code.decode(errors='replace'), 'python')}\n\n"
            f"The judge rejected it:\n\n{fenced(reporting.describe(report))}\n\n"
            "Answer with the whole corrected file.\n"
        )


def run_generator(command: str, timeout: float, prompt: str) -> bytes:
    """Through files, so that a command which reads nothing, or leaves a child behind, cannot block it."""
    with (
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as errors,
    ):
        given.write(prompt.encode(errors="replace"))
        given.seek(0)
        trouble = _run_shell(command, timeout, given, out, errors)
        out.seek(0)
        answer = out.read(_MOST_BYTES + 1)
        trouble = trouble or _trouble_with(answer)
        if not trouble:
            return answer
        errors.seek(0)
        capture = Capture()
        while data := errors.read(2**20):
            capture.add(data)
        raise Failure(Status.GENERATOR_FAILED, f"the generator {trouble}", capture.text())


def _run_shell(
    command: str, timeout: float, given: IO[bytes], out: IO[bytes], errors: IO[bytes]
) -> str | None:
    """What went wrong, if anything. Nothing in the command's process group outlives the call."""
    process = subprocess.Popen(
        command, shell=True, stdin=given, stdout=out, stderr=errors, start_new_session=True
    )
    try:
        with _guarding(process.pid):
            status = process.wait(timeout)
        return f"exited with status {status}" if status else None
    except subprocess.TimeoutExpired:
        return f"did not finish within {timeout:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _trouble_with(answer: bytes) -> str | None:
    if not answer.strip():
        return "printed nothing"
    return f"printed more than {_MOST_BYTES} bytes" if len(answer) > _MOST_BYTES else None


@contextlib.contextmanager
def _guarding(group: int) -> Iterator[None]:
    """Ends a process group once a pipe from here closes, as it does even if this process is killed."""
    command = f"read line; kill -s KILL -- -{group} 2>/dev/null"
    with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _keep(code: bytes, stem: Path) -> Path:
    paths = (stem.with_name(f"{stem.name}_{number}.py") for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    with explaining_failure(path):
        path.write_bytes(code)
    return path
