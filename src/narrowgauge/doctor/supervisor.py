"""Take all ranks' workers through one step at a time, each with a deadline.

Every supervisor learns every rank's outcome, so all of them decide alike what comes next.
"""

import contextlib
import functools
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from narrowgauge.core.errors import UserError
from narrowgauge.doctor.board import Board, open_store
from narrowgauge.doctor.steps import COMM_SHARE, Steps
from narrowgauge.doctor.worker import EXIT_SECONDS, Outcome, Status, Step, Worker

_POLL_SECONDS = 0.05
# After one rank has failed or been signalled, the others get this long to say how they fared.
_GRACE_SECONDS = 3.0
# Beyond a step's deadline, for a supervisor to bury its worker and post.
_SLACK_SECONDS = 3 * EXIT_SECONDS


class Verdict(NamedTuple):
    outcomes: dict[int, Outcome]  # by rank
    seconds: float  # of the slowest
    timed_out: bool

    @property
    def status(self) -> Status:
        return max(outcome.status for outcome in self.outcomes.values())

    @property
    def failed(self) -> bool:
        return self.status >= Status.WRONG


class Interrupted(Exception):
    """Nothing more can run: a supervisor is missing, or was told to stop."""

    def __init__(self, absent: list[int], signals: dict[int, str]) -> None:
        self.absent, self.signals = absent, signals


class Supervisor:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._board = timeout, Board(timeout)
        self.rank, self.size = self._board.rank, self._board.size
        self._worker: Worker | None = None
        self._steps = 0
        self._signal: str | None = None

    @property
    def has_worker(self) -> bool:
        return self._worker is not None

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        # torchrun sends SIGTERM to the survivors of a rank that dies, which they should live to report.
        def note(number: int, _: object) -> None:
            self._signal = signal.Signals(number).name

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            self.dismiss_worker()
            for number, handler in before.items():
                signal.signal(number, handler)

    def meet(self) -> None:
        self._gather("arrived", None, time.monotonic() + self._timeout)

    def part(self) -> None:
        """torchrun ends all ranks once one exits with a status, so none may leave before the report."""
        with contextlib.suppress(Interrupted, UserError):
            self._gather("reported", None, time.monotonic() + _GRACE_SECONDS)

    def take(self, step: Step) -> Verdict:
        """If the step leaves the ranks out of step, their workers are gone afterwards."""
        self._steps += 1
        topic, started = str(self._steps), time.monotonic()
        if self._worker is None:
            own_store = functools.partial(open_store, f"workers/{topic}", 2 * self._timeout)
            self._worker = Worker(Steps(own_store, self._timeout), self._timeout)
        self._worker.begin(step)
        own = self._await(self._worker, topic, started + self._timeout)
        if own.status >= Status.STALLED:
            self._board.raise_flag(topic)
        deadline = started + self._timeout + _SLACK_SECONDS
        posts = self._gather(topic, [*own, time.monotonic() - started], deadline)
        outcomes = {rank: Outcome(Status(status), text) for rank, (status, text, _) in posts.items()}
        seconds = max(seconds for *_, seconds in posts.values())
        is_broken = any(outcome.status >= Status.STALLED for outcome in outcomes.values())
        if is_broken:
            self.dismiss_worker()
        return Verdict(outcomes, seconds, timed_out=is_broken and seconds >= COMM_SHARE * self._timeout)

    def dismiss_worker(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None

    def _await(self, worker: Worker, topic: str, deadline: float) -> Outcome:
        why, has_heard = f"did not finish within {self._timeout:g} s", False
        while (outcome := worker.outcome(_POLL_SECONDS)) is None:
            if self._signal or time.monotonic() > deadline:
                return Outcome(Status.STALLED, why + worker.locate())
            if not has_heard and self._board.is_flagged(topic):
                has_heard = True
                if (soon := time.monotonic() + _GRACE_SECONDS) < deadline:
                    why, deadline = "had not finished", soon
        return outcome

    def _gather(self, topic: str, value: object, deadline: float) -> dict[int, Any]:
        self._board.post(topic, {"value": value, "signal": self._signal})
        pause = 1e-3
        while not (posts := self._board.read(topic)) and time.monotonic() < deadline:
            if self._signal:
                # The signal may not have reached the other nodes, whose workers would go on.
                self._board.raise_flag(topic)
                deadline = min(deadline, time.monotonic() + 2 * _GRACE_SECONDS)
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
        posts = posts or self._board.read(topic, partly=True)
        signals = {rank: post["signal"] for rank, post in posts.items() if post["signal"]}
        if signals or len(posts) < self.size:
            raise Interrupted([rank for rank in range(self.size) if rank not in posts], signals)
        return {rank: post["value"] for rank, post in posts.items()}
