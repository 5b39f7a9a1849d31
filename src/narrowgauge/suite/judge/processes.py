"""The supervisor's children: forking a rank, hearing from it, and leaving nothing behind."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from narrowgauge.suite.judge.capture import Capture

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# Fields of /proc/PID/stat after the name, and the flag that Linux sets before it closes a process's files.
_PARENT, _FLAGS, _IS_EXITING = 1, 6, 0x4


class Child:
    def __init__(
        self, serve: Callable[[Connection], None], stack_file: Path, others: list[Connection]
    ) -> None:
        """`others` are the supervisor's pipes, which the child must not keep open."""
        self.pipe, theirs = multiprocessing.Pipe()
        self.printed, output = os.pipe()
        self.capture, self._stack_file = Capture(), stack_file
        self._exit_code: int | None = None
        self.pid = os.fork()
        if not self.pid:
            try:
                for pipe in (self.pipe, *others):
                    pipe.close()
                _detach(output, stack_file)
                serve(theirs)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        os.close(output)
        os.set_blocking(self.printed, False)

    def read_output(self) -> None:
        """At most what a pipe can hold, so a rank that prints without end cannot stall the deadline."""
        with contextlib.suppress(BlockingIOError):
            self.capture.add(os.read(self.printed, 2**20))

    def take_messages(self) -> list[object]:
        messages = []
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                messages.append(self.pipe.recv())
        return messages

    def take_output(self) -> str:
        self.read_output()
        text, self.capture = self.capture.text(), Capture()
        return text

    def death(self) -> str | None:
        """How it ended, if it has."""
        if self._exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if not pid:
                return None
            self._exit_code = os.waitstatus_to_exitcode(status)
        if self._exit_code >= 0:
            return f"exited with status {self._exit_code}"
        return f"was killed by signal {-self._exit_code} ({signal.strsignal(-self._exit_code)})"

    def is_dying(self) -> bool:
        """Its sockets may close long before it is dead, since the driver must first free its GPU."""
        with contextlib.suppress(OSError, IndexError):
            return self.death() is None and bool(_read_stat(self.pid, _FLAGS) & _IS_EXITING)
        return False

    def stack(self) -> list[str]:
        """Where its main thread is, innermost first."""
        if self.death() is None:
            os.kill(self.pid, signal.SIGUSR1)
        for _ in range(50):
            time.sleep(0.02)
            text = self._stack_file.read_text(errors="replace") if self._stack_file.exists() else ""
            if "in serve" in text:
                break
        # The main thread is the oldest, and so the last.
        return [line.strip() for line in text.rpartition("most recent call first):")[2].strip().splitlines()]

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.pipe.close()
        os.close(self.printed)


def adopt_orphans() -> None:
    """Descendants that leave their process group, as compilers under ninja do, then still come back here."""
    _control(_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    """Each child's death makes its own children ours, so this goes on until there are none."""
    while True:
        for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
            with contextlib.suppress(OSError, IndexError):
                if _read_stat(pid, _PARENT) == os.getpid():
                    os.kill(pid, signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.01)


def _read_stat(pid: int, field: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[field])


def _detach(output: int, stack_file: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)
    _control(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, os.open(stack_file, os.O_WRONLY | os.O_CREAT))


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
