"""The process that owns the ranks and the deadline.

It imports torch once and never touches a GPU, so new ranks cost only a fork. However the command ends, its
pipe closes, and the supervisor clears up.
"""

import contextlib
import functools
import gc
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from narrowgauge.suite.judge import processes, rank
from narrowgauge.suite.judge.capture import plain
from narrowgauge.suite.judge.messages import Fault, Findings, Meeting, Outcome, Status, Step, Task

# The least that steps other than the solution's own get, however short the task's timeout.
_PATIENCE = 120.0
# A rank that dies makes its peers raise, and their reports may come first.
_GRACE, _LONGEST_DEATH = 0.2, 20.0
_WAITING = re.compile(r"(torch/distributed|narrowgauge/comm|suite/judge)/|in (synchronize|_clock)$")


class Ranks:
    def __init__(self, task: Task, client: Connection) -> None:
        self._client, self._folder = client, Path(tempfile.mkdtemp(prefix="narrowgauge-"))
        self._shape = (task.ranks, task.placement)
        self._children: list[processes.Child] = []
        self.are_usable = True

    def fit(self, task: Task) -> bool:
        is_alive = not any(child.death() for child in self._children)
        return is_alive and not task.is_alone and self._shape == (task.ranks, task.placement)

    def run(self, task: Task) -> Outcome:
        started = time.monotonic()
        for index in range(len(self._children), task.ranks):
            serve = functools.partial(rank.serve, index, task.ranks, task.placement, self._folder)
            others = [self._client, *(child.pipe for child in self._children)]
            self._children.append(processes.Child(serve, self._folder / f"stack{index}", others))
        self._send(task)
        outcome = self._follow(task)
        self.are_usable = bool(outcome.findings) and not task.is_alone
        outputs = {index: child.take_output() for index, child in enumerate(self._children)}
        outcome.output = {index: text for index, text in outputs.items() if text}
        if fault := outcome.fault:
            outcome.fault = fault._replace(message=plain(fault.message), detail=plain(fault.detail))
        outcome.seconds = time.monotonic() - started
        return outcome

    def stop(self) -> None:
        while self._children:
            self._children.pop().stop()
        processes.end_descendants()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, message: object) -> None:
        for child in self._children:
            with contextlib.suppress(ConnectionError):
                child.pipe.send(message)

    def _follow(self, task: Task) -> Outcome:
        steps = [Step("its start", Status.SETUP_FAILED)] * task.ranks
        waiting: dict[int, Any] = {}
        finished: dict[int, Findings] = {}
        heard = time.monotonic()
        while len(finished) < task.ranks:
            for index, message in self._listen():
                heard = time.monotonic()
                if isinstance(message, Step):
                    steps[index] = message
                elif isinstance(message, Meeting):
                    waiting[index] = message.value
                elif isinstance(message, Findings):
                    finished[index] = message
                else:
                    self._wait_for_deaths()
                    return Outcome(self._crash(steps) or message)
            if len(waiting) == task.ranks:
                self._send([waiting.pop(index) for index in range(task.ranks)])
            if crash := self._crash(steps):
                return Outcome(crash)
            busy = {i: step for i, step in enumerate(steps) if i not in waiting and i not in finished}
            is_theirs = any(step.blame == Status.RAISED for step in busy.values())
            limit = task.timeout if is_theirs else max(task.timeout, _PATIENCE)
            if busy and time.monotonic() - heard > limit:
                return Outcome(self._hang(busy, limit))
        return Outcome(finished[0].fault, [finished[index] for index in range(task.ranks)])

    def _listen(self) -> list[tuple[int, Any]]:
        ends: list[Any] = [end for child in self._children for end in (child.pipe, child.printed)]
        ready, messages = wait([self._client, *ends], 0.1), []
        # The client says nothing during a task, so this is the end of its pipe.
        if self._client in ready:
            raise EOFError
        for index, child in enumerate(self._children):
            if child.printed in ready:
                child.read_output()
            messages += [(index, message) for message in child.take_messages()]
        return messages

    def _wait_for_deaths(self) -> None:
        deadline = time.monotonic() + _LONGEST_DEATH
        time.sleep(_GRACE)
        while any(child.is_dying() for child in self._children) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _crash(self, steps: list[Step]) -> Fault | None:
        for index, child in enumerate(self._children):
            if death := child.death():
                # It may have begun another step since it was last heard.
                unread = [message for message in child.take_messages() if isinstance(message, Step)]
                step = (unread or [steps[index]])[-1]
                return Fault(step.status(Status.CRASHED), f"rank {index} {death} in {step.name}", index)
        return None

    def _hang(self, busy: dict[int, Step], limit: float) -> Fault:
        """Blames a rank that is not merely waiting for another, if there is one."""
        stacks = {index: self._children[index].stack() for index in busy}
        stuck = [index for index, stack in stacks.items() if not (stack and _WAITING.search(stack[0]))]
        first = (stuck or list(busy))[0]
        message = f"rank {first} did not finish {busy[first].name} within {limit:g} s"
        if others := [str(index) for index in busy if index != first]:
            message += f"; nor did rank {', '.join(others)}"
        lines = []
        for index, stack in stacks.items():
            lines += [f"rank {index}, innermost first:"]
            lines += [f"  {line}" for line in stack if "suite/judge/" not in line and "runpy" not in line][:6]
        return Fault(busy[first].status(Status.TIMED_OUT), message, first, "\n".join(lines))


def supervise(client: Connection) -> None:
    processes.adopt_orphans()
    rank.preload()
    # A full collection in a rank would walk, and so copy, all that was forked.
    gc.freeze()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ranks = None
    try:
        while True:
            task = client.recv()
            if ranks is not None and not ranks.fit(task):
                ranks.stop()
                ranks = None
            ranks = ranks or Ranks(task, client)
            outcome = ranks.run(task)
            if not ranks.are_usable:
                ranks.stop()
                ranks = None
            client.send(outcome)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if ranks is not None:
            ranks.stop()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError, SystemExit):
        supervise(Connection(int(sys.argv[1])))
    # Unloading torch takes a second.
    os._exit(0)
