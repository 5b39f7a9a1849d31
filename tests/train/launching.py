"""Start the command on several ranks as torchrun does, but by forking a process that has done the imports."""

import contextlib
import dataclasses
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import typer

from narrowgauge.train.presets import PRESETS

# Five sequences leave remainders on two and four ranks; the last of the six for validation leaves some none.
MICRO = dataclasses.replace(
    PRESETS["tiny"],
    layers=1,
    hidden=32,
    heads=2,
    kv_heads=1,
    head_dim=16,
    expert_width=32,
    batch_size=5,
    sequence_length=32,
    validation_sequences=6,
    learning_rate=2e-3,
    # Large enough to show in the router's gradient if each rank balanced its own tokens.
    balancing_weight=0.1,
)
TEST_PRESETS = {"micro": MICRO, "micro2": dataclasses.replace(MICRO, layers=2)}
_PATIENCE = 180


class Exit(NamedTuple):
    status: int
    output: str
    errors: str


class Launcher:
    def __init__(self):
        self._parent = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_everything)

    def close(self):
        self._parent.shutdown()

    def __call__(self, ranks, *arguments, around=None):
        """`narrowgauge train`, with an `Exit` for each rank. Each runs within `around(rank)`."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return self._parent.submit(_launch, ranks, [*map(str, arguments)], store.port, around).result()


def _import_everything():
    # Asking CUDA itself would break it for forked processes.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    # A GPU has only so many queues for all its processes.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "2"
    # transformers imports it if it is there, and it starts CUDA.
    sys.modules["torchao"] = None
    torch.set_num_threads(1)
    from narrowgauge.cli import app
    from narrowgauge.integrations.transformers import trainer  # noqa: F401
    from narrowgauge.train import loop, run  # noqa: F401

    # typer imports more when it first parses.
    typer.main.get_command(app).commands["train"].make_context("train", [])
    PRESETS.update(TEST_PRESETS)
    # Drawing would take longer than these runs do.
    loop.plot_runs = lambda folders, file: file.touch()
    # Or each rank's collector would copy every page that it inherits.
    gc.freeze()


def _launch(size, arguments, port, around):
    with tempfile.TemporaryDirectory() as logs:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=_run, args=(rank, size, arguments, port, around, logs)
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _PATIENCE
        # Survivors must leave by themselves, except after a kill, which takes the whole job.
        while (alive := [each for each in ranks if each.is_alive()]) and time.monotonic() < deadline:
            if any(each.exitcode == -signal.SIGKILL for each in ranks):
                break
            multiprocessing.connection.wait([each.sentinel for each in alive], 1)
        for process in ranks:
            process.kill()
            process.join()
        return [
            Exit(process.exitcode, *(Path(logs, f"{rank}.{stream}").read_text() for stream in (1, 2)))
            for rank, process in enumerate(ranks)
        ]


def _run(rank, size, arguments, port, around, logs):
    from narrowgauge.cli import main

    for stream in (1, 2):
        os.dup2(os.open(f"{logs}/{rank}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    sys.argv = ["narrowgauge", "train", *arguments]
    with around(rank) if around else contextlib.nullcontext():
        main()
