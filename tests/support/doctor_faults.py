"""`narrowgauge doctor` with faults, as a script for each rank. Its first argument names the scenario."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.cli import main
from narrowgauge.comm.symmetric import memory, topology
from narrowgauge.doctor import board, checks, supervisor
from narrowgauge.runtime.context import watching_launches

SHORT_SECONDS = 0.5
HANGING = Path("hanging")
_contexts = contextlib.ExitStack()


def own_rank():
    return int(os.environ["RANK"])


def keep_only(*names):
    kept = {name: checks.CHECKS[name] for name in names}
    checks.CHECKS.clear()
    checks.CHECKS.update(kept)


def spoil(module, name, rank, fault):
    """On that rank, `fault(call)` runs in place of the function."""
    function = getattr(module, name)
    if rank == own_rank():
        setattr(module, name, lambda *args, **options: fault(lambda: function(*args, **options)))


def shorten_deadlines(*names):
    """Only of the checks that are to hang, since a busy machine may be slow at any other."""
    wait = supervisor.Supervisor._await

    def begin(worker, step, begin=supervisor.Worker.begin):
        worker.is_hanging = any(f"{name!r})" in repr(step) for name in names)
        begin(worker, step)

    def wait_briefly(self, worker, topic, deadline):
        while worker.is_hanging and not HANGING.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return wait(self, worker, topic, time.monotonic() + SHORT_SECONDS if worker.is_hanging else deadline)

    supervisor.Worker.begin, supervisor.Supervisor._await = begin, wait_briefly


def hang_with_the_gil(_):
    """No other thread of the process runs, nor any handler of a signal."""
    HANGING.touch()
    while True:
        ctypes.PyDLL(None).pause()


def change_one_element(call):
    out = call()
    out[5, 7] += 1
    return out


def double_gradient(call):
    out = call()
    out.register_hook(lambda grad: 2 * grad)
    return out


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("no room")


def kill_supervisor(_):
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(1)


def one_of_each():
    keep_only(
        *("all_to_all", "reduce_scatter", "broadcast", "all_gather", "all_reduce"),
        *("moe.experts, forward and backward", "all_reduce_bias"),
    )
    spoil(ng.comm, "all_to_all", 1, change_one_element)
    spoil(ng.comm, "reduce_scatter", 1, lambda _: signal.raise_signal(signal.SIGSEGV))
    spoil(ng.comm, "broadcast", 1, hang_with_the_gil)
    shorten_deadlines("broadcast")
    spoil(ng.comm, "all_gather", 0, run_out_of_memory)
    spoil(ng.moe, "experts", 1, double_gradient)
    spoil(ng.fused, "all_reduce_bias", 1, kill_supervisor)


def dead_link():
    hanging = ("all_to_all", "broadcast", "all_gather")
    keep_only(*hanging, "all_reduce")
    for name in hanging:
        spoil(ng.comm, name, own_rank(), hang_with_the_gil)
    shorten_deadlines(*hanging)
    supervisor.COMM_SHARE = 0


def hung_process_group():
    spoil(dist, "all_reduce", 1, hang_with_the_gil)
    shorten_deadlines("join")


def kernels():
    """Each rank leaves the names of the kernels that it launched in the current folder."""
    # Unlike is_available, counting does not start the driver, which the workers could not inherit.
    if not torch.cuda.device_count():
        from narrowgauge.runtime.compat.interpreter.repairs import repair

        repair()
        _contexts.enter_context(ng.backend("triton"))

    def note(launched):
        with Path(f"kernels.{own_rank()}").open("a") as file:
            print(launched.kernel, file=file)

    _contexts.enter_context(watching_launches(note))


def two_nodes():
    """Of two ranks each. The second has no NVLink."""
    kernels()
    keep_only("all_reduce, small")
    os.environ.update(LOCAL_RANK=str(own_rank() % 2), LOCAL_WORLD_SIZE="2")
    locate, find = topology.locate_rank, topology.find_obstacle
    topology.locate_rank = lambda device: locate(device) | {"machine": str(own_rank() // 2)}
    topology.find_obstacle = lambda places: (
        find(places) or ("there is no NVLink" if own_rank() >= 2 else None)
    )


def broken_symmetric_memory():
    kernels()
    keep_only("all_reduce")
    spoil(memory, "allocate", 1, lambda _: os._exit(7))


def spinning_kernel():
    from narrowgauge.comm.symmetric.transport import Symmetric

    def impatiently(call):
        ng.comm.configure(timeout=SHORT_SECONDS)
        return call()

    kernels()
    keep_only("start_all_gather", "all_gather")
    spoil(Symmetric, "barrier", 0, impatiently)
    spoil(Symmetric, "barrier", 1, hang_with_the_gil)


def signalled():
    spoil(ng.comm, "all_reduce", 1, lambda _: hang_with_the_gil(os.kill(os.getppid(), signal.SIGTERM)))


def frozen_store():
    server = _contexts.enter_context(socket.create_server(("127.0.0.1", 0)))
    os.environ["MASTER_PORT"] = str(server.getsockname()[1])
    board._LEAST_SECONDS = 0


def nothing():
    pass


def run(scenario, *arguments):
    globals()[scenario]()
    sys.argv = ["narrowgauge", "doctor", *arguments]
    main()


def run_forked(environment, folder, *arguments):
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open(f"output.{own_rank()}", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open(f"errors.{own_rank()}", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    run(*arguments)


if __name__ == "__main__":
    run(*sys.argv[1:])
