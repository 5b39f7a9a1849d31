"""Run a function on several ranks: processes that stay alive between tests, or streams of one GPU.

Without a GPU, the processes run the real kernels in Triton's interpreter, over shared memory.
"""

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import runpy
import tempfile
import traceback
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import narrowgauge as ng
from narrowgauge.runtime import plans
from narrowgauge.runtime.context import watching_launches
from support import gloo, inductor

# Ranks that share a GPU with other tests have taken two minutes over one run of a trainer.
_PATIENCE = 300
_PRELOADED = ["torch", "torch._dynamo", "narrowgauge", "triton", "pytest"]
# Each rank would take longer over these than over its tests. With a GPU they may start CUDA before the fork.
_TRAINERS = [
    *("transformers.trainer", "peft", "trl.trainer.sft_trainer", "narrowgauge.integrations.transformers"),
    *("megatron.core.models.gpt.gpt_layer_specs", "megatron.core.optimizer"),
]


def worlds(*, kernels=(), distributed=(), streams=()):
    """A mark that runs a test on these numbers of ranks, on each transport.

    The interpreter is slow, so of 2, 3 and 4 ranks it takes only 3. The torch.distributed transport
    runs on gloo, and on a GPU also on NCCL.
    """
    kernels = (3,) if kernels == (2, 3, 4) and not torch.cuda.is_available() else kernels
    in_pool = [("kernels", size) for size in kernels] + [("distributed", size) for size in distributed]
    params = [pytest.param(each, marks=pytest.mark.xdist_group("processes")) for each in in_pool]
    if torch.cuda.is_available():
        on_nccl = [pytest.mark.xdist_group("processes"), pytest.mark.nccl]
        params += [pytest.param(("nccl", size), marks=on_nccl) for size in distributed]
    params += [pytest.param(("streams", size), marks=pytest.mark.gpu) for size in streams]
    return pytest.mark.parametrize("world", params, indirect=True, ids=lambda each: f"{each[0]}{each[1]}")


def own_device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device), tree)


@contextlib.contextmanager
def _watching(kind):
    """Force a transport, dirty all new memory, and gather the names of the kernels launched."""
    # A process runs one test after another, and each may change what a launch depends on.
    plans.forget()
    names = []
    torch.use_deterministic_algorithms(True, warn_only=True)
    fastest = contextlib.nullcontext() if torch.cuda.is_available() else ng.backend("triton")
    try:
        with (
            ng.backend("reference") if kind == "distributed" else fastest,
            watching_launches(lambda launched: names.append(launched.kernel)),
        ):
            yield names
    finally:
        torch.use_deterministic_algorithms(False)


class StreamWorld:
    kind = "streams"

    def __init__(self, size):
        from narrowgauge.comm.streams import Streams

        self.size, self.streams = size, Streams(size, own_device())

    def run(self, function, inputs, **options):
        """`function(group, *inputs[rank], **options)` on each rank. It must not wait for the GPU."""
        inputs = _moved(inputs, own_device())

        def work(group):
            return function(group, *inputs[group.rank()], **options)

        with _watching(self.kind) as self.launches:
            self.streams.warm_up(work)
            self.launches.clear()
            results = self.streams.run(work)
        self.launches = self.launches[: len(self.launches) // self.size]
        self.streams.check()
        return _moved(results, "cpu")


class ProcessWorld:
    def __init__(self, pool, members, kind):
        self._pool, self._members, self.kind, self.size = pool, members, kind, len(members)

    def run(self, function, inputs, **options):
        """`function(group, *inputs[rank], **options)` on each rank. It is a top-level function."""
        tasks = {
            rank: _Task(
                function.__code__.co_filename, function.__name__, self.kind, self._members, own, options
            )
            for rank, own in zip(self._members, inputs, strict=True)
        }
        results, launches = zip(*self._pool.run(tasks), strict=True)
        self.launches = launches[0]
        return list(results)


class _Task(NamedTuple):
    file: str
    name: str
    kind: str
    members: tuple
    inputs: tuple
    options: dict


class Processes:
    """A failure may leave ranks out of step, so it replaces them all."""

    def __init__(self, size, backend="gloo"):
        self.size, self._backend, self._workers = size, backend, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """The next task starts new ones."""
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def world(self, size, kind):
        """The last ranks, so that a rank in the group is not its rank in the world."""
        if size > self.size:
            pytest.skip(f"there are only {self.size} processes")
        return ProcessWorld(self, tuple(range(self.size - size, self.size)), kind)

    def run(self, tasks):
        self._workers = self._workers or self._start()
        for rank, task in tasks.items():
            self._workers[rank][1].send_bytes(_pack(task))
        answers = [self._answer(self._workers[rank][1]) for rank in tasks]
        if failures := [answer for answer in answers if isinstance(answer, str)]:
            self.stop()
            pytest.fail("\n".join(failures[:2]), pytrace=False)
        return answers

    def _answer(self, pipe):
        try:
            return _unpack(pipe.recv_bytes()) if pipe.poll(_PATIENCE) else "a rank hangs"
        except EOFError:
            return None, []

    def _start(self):
        self._folder, context = tempfile.TemporaryDirectory(), fork_server()
        workers = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, self._backend, self._folder.name, theirs), daemon=True
            )
            process.start()
            theirs.close()
            workers.append((process, ours))
        return workers


def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED + ([] if torch.cuda.is_available() else _TRAINERS))
    return context


def _pack(message):
    """Plain pickle cannot restore FP8 tensors."""
    torch.save(message, file := io.BytesIO())
    return file.getvalue()


def _unpack(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def as_its_own_host(rank):
    """The environment in which NCCL takes ranks that share a GPU. They talk over loopback."""
    return {
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_MAX_NCHANNELS": "2",
        "NCCL_BUFFSIZE": str(2**20),
        "LOCAL_RANK": "0",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "0",
    }


def _serve(rank, size, backend, folder, pipe):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    # A GPU has only so many queues for all its processes.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "2"
    if "nccl" in backend:
        os.environ.update(as_its_own_host(rank))
    # As in pytest's own process. The suite's references keep to the names that every release has.
    warnings.filterwarnings("error", category=FutureWarning, module=r"narrowgauge\.(?!suite\.problems)")
    torch.set_num_threads(1)
    # A full collection would walk, and so copy, all that was forked.
    gc.freeze()
    if not torch.cuda.is_available():
        from narrowgauge.runtime.compat.interpreter.repairs import repair

        repair()
        gloo.share_one_device()
    inductor.compile_plainly()
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    groups = {tuple(range(first, size)): dist.new_group(range(first, size)) for first in range(1, size)}
    groups[tuple(range(size))] = dist.group.WORLD
    load = functools.cache(runpy.run_path)
    while True:
        task = _unpack(pipe.recv_bytes())
        try:
            function, group = load(task.file)[task.name], groups[task.members]
            ng.comm.configure(group, timeout=_PATIENCE / 2)
            with _watching(task.kind) as launches:
                result = function(group, *_moved(task.inputs, own_device()), **task.options)
            ng.comm.check(group)
            pipe.send_bytes(_pack((_moved(result, "cpu"), launches)))
        except BaseException:
            pipe.send_bytes(_pack(f"rank {rank}: {traceback.format_exc()}"))
