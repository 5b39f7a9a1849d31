"""The process that does a rank's work, forked by a supervisor that never touches the GPU.

Nothing can interrupt a hung NCCL call or a spinning kernel from inside, and a bad access ruins the CUDA
context. A process can always be killed, and replaced for the remaining checks.
"""

import contextlib
import enum
import faulthandler
import gc
import math
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from narrowgauge.doctor.checks import WrongResult
from narrowgauge.doctor.steps import Steps, Unavailable

# For a killed process to go. One that is stuck in the driver never does.
EXIT_SECONDS = 5.0
_STACK_SECONDS = 2.0
_LONGEST_ERROR = 600

Step = Callable[[Steps], str]


class Status(enum.IntEnum):
    """Of several failures, the later one here is more likely to be the cause."""

    PASSED = enum.auto()
    UNAVAILABLE = enum.auto()
    WRONG = enum.auto()
    # After the rest, the ranks may be out of step.
    STALLED = enum.auto()
    RAISED = enum.auto()
    DIED = enum.auto()


class Outcome(NamedTuple):
    status: Status
    text: str


class Worker:
    def __init__(self, steps: Steps, timeout: float) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._exit_code: int | None = None
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(steps, theirs, self._stacks.fileno(), timeout)
        theirs.close()

    def begin(self, step: Step) -> None:
        # `outcome` reports a worker that has died.
        with contextlib.suppress(OSError):
            self._pipe.send(step)

    def outcome(self, seconds: float) -> Outcome | None:
        """None if the step goes on for longer."""
        try:
            return self._pipe.recv() if self._pipe.poll(seconds) else None
        except (EOFError, OSError):
            code = self._wait()
        if code is None:
            how = "is dying"
        else:
            how = (
                f"died with status {code}"
                if code >= 0
                else f"died of signal {-code} ({signal.strsignal(-code)})"
            )
        return Outcome(Status.DIED, how + self._last_stack())

    def locate(self) -> str:
        """Where it is now, to follow a sentence."""
        os.kill(self._pid, signal.SIGUSR1)
        deadline = time.monotonic() + _STACK_SECONDS
        while "in _serve" not in self._read_stacks() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self._last_stack()

    def stop(self) -> None:
        if self._exit_code is None:
            os.kill(self._pid, signal.SIGKILL)
            self._wait()
        self._pipe.close()
        self._stacks.close()

    def _wait(self) -> int | None:
        deadline = time.monotonic() + EXIT_SECONDS
        while time.monotonic() < deadline:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(status)
                break
            time.sleep(0.01)
        return self._exit_code

    def _read_stacks(self) -> str:
        return os.pread(self._stacks.fileno(), 2**16, 0).decode(errors="replace")

    def _last_stack(self) -> str:
        """The innermost frame, and the innermost of ours."""
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', self._read_stacks())
        ours = [frame for frame in frames if Path(frame[0]).is_relative_to(Path(__file__).parents[1])]
        places = (f"{name} ({Path(file).name}:{line})" for file, line, name in frames[:1] + ours[:1])
        return f", in {', under '.join(dict.fromkeys(places))}" if frames else ""


def _serve(steps: Steps, pipe: Connection, stacks: int, timeout: float) -> NoReturn:
    try:
        # A full collection would copy every inherited page.
        gc.freeze()
        # These reach the whole process group, and are the supervisor's to act on.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
        while True:
            step = pipe.recv()
            # So that a hung worker does not keep its GPU for ever if its supervisor is killed.
            signal.alarm(math.ceil(timeout + 2 * EXIT_SECONDS))
            outcome = _attempt(step, steps)
            signal.alarm(0)
            pipe.send(outcome)
    finally:
        os._exit(1)


def _attempt(step: Step, steps: Steps) -> Outcome:
    try:
        return Outcome(Status.PASSED, step(steps))
    except Unavailable as reason:
        return Outcome(Status.UNAVAILABLE, str(reason))
    except WrongResult as difference:
        return Outcome(Status.WRONG, str(difference))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        # Our collectives' advice on their deadline is for programs.
        message = " ".join(str(error).partition("; ng.comm.configure(timeout")[0].split())[:_LONGEST_ERROR]
        where = f"{place.name} ({Path(place.filename).name}:{place.lineno})"
        return Outcome(Status.RAISED, f"{type(error).__name__} in {where}: {message}")
