"""Handing solutions to the judge. One set of ranks serves all the tests that leave it usable."""

import atexit
import dataclasses
import functools
import textwrap
import time
from pathlib import Path

from narrowgauge.suite import catalog, reporting
from narrowgauge.suite.judge.client import Judge
from support.workers import sharing

FILES = Path(__file__).parents[1] / "suite" / "files"
# For a module's `pytestmark`: another worker would have to start a judge of its own.
together = sharing("judge")

_HEAD = """\
import os, subprocess, sys, time
import torch
import torch.distributed as dist
import narrowgauge as ng

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""


@functools.cache
def shared_judge():
    judge = Judge()
    atexit.register(judge.__exit__)
    return judge


def judge(problem, solution=None, *, alone=False, **options):
    """The report. Unless `alone`, the file runs on ranks that are there already."""
    entry = catalog.find(problem)
    task = dataclasses.replace(shared_judge().task(entry.path, solution, **options), is_alone=alone)
    return reporting.make_report(entry, task, shared_judge().run(task))


def write(folder, source, number=1):
    """A solution's file, in which the problem's `reference` and the usual modules are at hand."""
    path = folder / "candidate.py"
    path.write_text(f"{_HEAD}reference = ng.suite.problem({number}).reference\n{textwrap.dedent(source)}")
    return path


def expect(report, status, *words):
    text = reporting.describe(report)
    assert report["status"] == status, text
    for each in words:
        assert each in text, text


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
