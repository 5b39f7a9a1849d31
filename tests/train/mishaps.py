"""What the tests do to a rank. Each is a context manager around its whole life, given its number last."""

import contextlib
import json
import os
import pty
import resource
import signal
import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from narrowgauge import comm
from narrowgauge.train import checkpoint, loop, run, shards
from narrowgauge.train.trainer import Trainer
from support.ranks import as_its_own_host
from support.synchronization import forbidding_synchronization


@contextlib.contextmanager
def _around_steps(context):
    """`context(trainer, step)` is a generator, and the step is taken at its yield."""
    step, context = Trainer.step, contextlib.contextmanager(context)

    def wrapped(trainer, number, batch):
        with context(trainer, number):
            return step(trainer, number, batch)

    with mock.patch.object(Trainer, "step", wrapped):
        yield


@contextlib.contextmanager
def on_nccl(around, rank):
    """Each rank takes itself for another host, so NCCL lets them share the GPU."""
    os.environ.update(as_its_own_host(rank))

    def check_backend(trainer, step):
        assert "cuda:nccl" in torch.distributed.get_backend_config()
        yield

    with _around_steps(check_backend), around(rank):
        yield


def watch_gradients(folder, rank, *, may_wait=False):
    """Write the squared norm of this rank's part of each first gradient. On a GPU, no later step may wait."""

    def record(trainer):
        parts = {name: weight.grad for weight, name in trainer._names.items()}
        parts = {name: part.to_local() if isinstance(part, DTensor) else part for name, part in parts.items()}
        squares = {name: part.square().sum().item() for name, part in parts.items()}
        Path(f"{folder}.{rank}.json").write_text(json.dumps(squares))

    def watch(trainer, step):
        if step == 0:
            with register_optimizer_step_pre_hook(lambda *_: record(trainer)):
                yield
        elif torch.cuda.is_available() and trainer._settings.experts == "narrowgauge" and not may_wait:
            with forbidding_synchronization():
                yield
        else:
            yield

    return _around_steps(watch)


class _PeakMemory(TorchDispatchMode):
    """The most bytes that the results of all operations, factories included, have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if DTensor in types:
            # It comes back here with the local tensors.
            return NotImplemented
        result = operation(*arguments, **(keywords or {}))
        tensors = [each for each in tree_leaves(result) if type(each) is torch.Tensor and not each.is_meta]
        self._alive.update(each.untyped_storage() for each in tensors)
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._alive))
        return result


@contextlib.contextmanager
def stop_once_built(folder, rank):
    """In place of training, write the trainer's first state, and the memory that building it took."""
    build, peak = run._build_trainer, _PeakMemory()

    def write(trainer, *_):
        Path(folder, f"peak.{rank}").write_text(str(peak.bytes))
        dcp.save(trainer.state(), checkpoint_id=folder / "state")
        return 0

    def measured(*arguments):
        with peak:
            return build(*arguments)

    with mock.patch.multiple(run, _build_trainer=measured, _train=write):
        yield


def signal_last_rank(number, at_step, rank):
    def send(trainer, step):
        if step == at_step and rank == int(os.environ["WORLD_SIZE"]) - 1:
            signal.raise_signal(number)
        yield

    return _around_steps(send)


@contextlib.contextmanager
def lose_terminal(how, number, rank):
    """Both streams are lost by the second step, during which the signal comes, if there is one."""
    if how == "closed":
        os.closerange(1, 3)
        sys.stdout = sys.stderr = None
    else:
        os.environ["TERM"] = "xterm"
        reader, writer = pty.openpty() if how == "terminal" else os.pipe()
        for stream in (1, 2):
            os.dup2(writer, stream)

    def lose(trainer, step):
        if step == 1:
            if how != "closed":
                os.close(reader)
            print("a library's warning", file=sys.stderr, flush=True)
            if number:
                signal.raise_signal(number)
        yield

    # The tests themselves may run under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with _around_steps(lose):
        yield


@contextlib.contextmanager
def fail_after_one_checkpoint(how, rank):
    """Save every two steps, and fail during the fourth step or the save after it."""

    def die(*_):
        signal.raise_signal(signal.SIGKILL)

    def exhaust(*_):
        raise torch.OutOfMemoryError

    def fault(_):
        raise comm.CommError("rank 1 was sent 9 rows")

    def fail(trainer, step):
        if step == 3:
            embedding = trainer._model.model.embed_tokens
            match how, rank:
                case "killed in backward", 1:
                    embedding.register_forward_hook(lambda _, __, out: out.register_hook(die) and None)
                case "killed among the shards", 1:
                    shards._checksum = lambda file: die(os.truncate(file, 100))
                case "killed before the switch", 0:
                    checkpoint.save_file = die
                case "out of memory", 1:
                    embedding.register_forward_hook(exhaust)
                case "full disk", 1:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
                case "device fault", 1:
                    embedding.register_forward_hook(lambda _, __, out: out * torch.nan)
                    comm.check = fault
        yield

    loop.SECONDS_PER_CHECKPOINT, loop.STEPS_PER_READING = 0, 2
    with _around_steps(fail):
        yield


@contextlib.contextmanager
def add_arguments_on_rank_1(arguments, rank):
    sys.argv += arguments if rank == 1 else []
    yield


@contextlib.contextmanager
def compile_quickly(rank):
    """Without generating code. It says how many graphs were made."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    torch.compile = lambda function, **options: compile(function, backend=counter, **options)
    try:
        yield
    finally:
        print(f"{counter.frame_count} graphs")
