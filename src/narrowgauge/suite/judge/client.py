"""The command's end of the judge."""

import importlib.util
import multiprocessing
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Self

import torch

from narrowgauge.core.errors import UserError
from narrowgauge.suite import catalog
from narrowgauge.suite.contract import find_refusal
from narrowgauge.suite.judge.messages import Fault, Outcome, Status, Task, Timing, Topology

DEFAULT_TIMEOUT = 300.0


class Judge:
    """Use it in a `with` block. The supervisor starts with the first task, and serves all later ones."""

    def __init__(self, device: str = "auto") -> None:
        # Counting GPUs makes no context on them.
        self._gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
        if device == "cuda" and not self._gpus:
            raise UserError("--device cuda needs an NVIDIA GPU, and torch sees none")
        self._supervisor: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._supervisor is not None:
            self._supervisor.terminate()
            self._supervisor.wait()
            self._pipe.close()
            self._supervisor = None

    def task(
        self,
        problem: Path,
        solution: Path | None = None,
        *,
        ranks: int = 2,
        size: str = "tiny",
        seed: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        timing: Timing | None = None,
        lenient: bool = False,
    ) -> Task:
        return Task(
            problem=problem,
            solution=solution and solution.absolute(),
            ranks=ranks,
            placement=self._place(ranks),
            size=size,
            seed=secrets.randbits(32) if seed is None else seed,
            timeout=timeout,
            timing=timing,
            is_lenient=lenient,
            is_alone=solution is not None,
        )

    def run(self, task: Task) -> Outcome:
        # Anyone else's file may crash or hang when it is imported, so only the ranks do that.
        is_own = catalog.find(task.problem).is_own
        if is_own and (refusal := find_refusal(catalog.problem(task.problem).rules, task.ranks)):
            return Outcome(Fault(Status.REFUSED_RANKS, refusal))
        if self._supervisor is None:
            self._start()
        try:
            self._pipe.send(task)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.__exit__()
            return Outcome(Fault(Status.SETUP_FAILED, "the supervisor of the ranks has died"))
        except BaseException:
            # Its answer would be taken for the next task's.
            self.__exit__()
            raise

    def _place(self, ranks: int) -> Topology:
        if not self._gpus:
            return Topology.CPU
        return Topology.OWN_GPUS if ranks <= self._gpus else Topology.SHARED_GPU

    def _start(self) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            # Threads do not survive a fork.
            "OPENBLAS_NUM_THREADS": "1",
        }
        environment.pop("TRITON_INTERPRET", None)
        if not self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
            if importlib.util.find_spec("triton") is not None:
                environment["TRITON_INTERPRET"] = "1"
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-uP", "-m", "narrowgauge.suite.judge.supervisor", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                # Out of reach of the terminal's signals, so that it lives to clear up.
                start_new_session=True,
            )
