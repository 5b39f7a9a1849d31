"""Compile the kernels that real calls would launch, for any GPU, on a machine that has none.

The calls run on CPU tensors, and each launch compiles instead of running. Triton chooses between the
interpreter and the compiler on import, so tests do this inside `in_compiler_process`.
"""

import contextlib
import functools
import itertools
import os
import pickle
import re
import runpy
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

_INSTRUCTION_BYTES = 16
_lone = []


class Report(NamedTuple):
    name: str
    registers: int
    stack_bytes: int  # where spills go
    shared_bytes: int
    ptx: str
    cubin: bytes


class _AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        # Triton caches kernels by device, which keeps the targets apart.
        return self.arch

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(arch):
    """Yield a list that gathers each distinct kernel that the block launches."""
    kernels = []
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel not in kernels:
            kernels.append(kernel)

    # These load every module that asks about the device.
    import narrowgauge.fused.gather_matmul.hopper
    import narrowgauge.gemm.hopper
    import narrowgauge.gemm.syrk.hopper
    import narrowgauge.moe.kernels.gated_gemm
    import narrowgauge.quant.micro.hopper  # noqa: F401
    from narrowgauge.core import backend, group_kernels, row_blocks
    from narrowgauge.moe.kernels import hopper, portable, reference
    from narrowgauge.moe.parallel.symmetric import planning

    launch_fill, launch_sort = group_kernels.fill_table, portable.sort_slots

    def fill_table(offs, blocks, used=None):
        # The host's own operations index with the table, so it must be real.
        launch_fill(offs, blocks, used)
        row_blocks.fill_table(offs, blocks)

    def plan_nothing(launch_plan, *arguments):
        # The host checks the experts' ends, which no kernel has written.
        ends, places = launch_plan(*arguments)
        return [ends.zero_(), places]

    def sort_on_the_host_too(ids, order):
        launch_sort(ids, order)
        reference.sort_slots(ids, order)

    triton.runtime.driver.set_active(_AbsentGpu(arch))
    with contextlib.ExitStack() as stack:
        for module in (hopper, portable):
            stack.enter_context(mock.patch.object(module, "sort_slots", sort_on_the_host_too))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        stack.enter_context(mock.patch.object(group_kernels, "fill_table", fill_table))
        for name in ("plan_on_device", "plan_chunks_on_device"):
            plan = functools.partial(plan_nothing, getattr(planning, name))
            stack.enter_context(mock.patch.object(planning, name, plan))
        for name, module in list(sys.modules.items()):
            for query, answer in (("capability", arch), ("multiprocessors", 132)):
                if name.startswith("narrowgauge.") and hasattr(module, query):
                    stack.enter_context(mock.patch.object(module, query, return_value=answer))
        backend.fastest_backend.cache_clear()
        stack.callback(backend.fastest_backend.cache_clear)
        yield kernels


@contextlib.contextmanager
def counting_for(arch):
    """The same, but each kernel is only told apart. Nothing in the process can compile later."""
    with (
        mock.patch.object(triton.compiler, "compile", side_effect=lambda *_, **__: object()),
        compiling_for(arch) as kernels,
    ):
        yield kernels


def lone_rank(ranks):
    """A group's first rank, whose kernels never run and so need no peers."""
    from narrowgauge.comm import members, streams
    from narrowgauge.comm.symmetric import memory, transport, workspace

    def allocate(size):
        own = torch.empty(size, dtype=torch.uint8)
        return memory.Mapping(own, [own] * ranks)

    member, group = streams._Stream(0, ranks), streams.StreamGroup(f"lone-{len(_lone)}", 0, ranks)
    member.symmetric[torch.device("cpu")] = transport.Symmetric(workspace.Workspace(0, ranks, 132, allocate))
    members.virtual_members[group.group_name] = member
    _lone.append(member)
    return group


def _inspect(binary, tool, *options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        command = [tool.path, *options, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def report(kernel):
    cubin = kernel.asm["cubin"]
    usage = _inspect(cubin, triton.knobs.nvidia.cuobjdump, "-res-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Report(kernel.name, registers, stack, kernel.metadata.shared, kernel.asm["ptx"], cubin)


def hopper_sass(reports):
    """Each kernel's instructions, as text. The disassembler is slow to start, so one run reads them all."""
    codes = [_machine_code(report.cubin) for report in reports]
    listing = _inspect(b"".join(codes), triton.knobs.nvidia.nvdisasm, "--binary", "SM90a", "--no-dataflow")
    instructions = re.findall(r"/\*[0-9a-f]+\*/ +(.*);", listing)
    ends = [0, *itertools.accumulate(len(code) // _INSTRUCTION_BYTES for code in codes)]
    assert len(instructions) == ends[-1]
    return ["\n".join(instructions[start:end]) for start, end in itertools.pairwise(ends)]


def _machine_code(cubin):
    """The executable sections of the ELF file."""
    table, entry_bytes, entries = struct.unpack_from("<40xQ10xHH", cubin)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_bytes) for i in range(entries)]
    executable = 4
    return b"".join(cubin[start : start + size] for flags, start, size in sections if flags & executable)


def in_compiler_process(function, *args):
    """Call a top-level function of a test file in a process without the interpreter or a GPU."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    # LLVM spends about a tenth less time with these settings of malloc.
    environment["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=4096:glibc.malloc.hugetlb=1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, args)))
        script = f"import gc; gc.set_threshold(100_000); from {__name__} import _serve; _serve()"
        command = [sys.executable, "-c", script, message]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return pickle.loads(message.read_bytes())


def _serve():
    message = Path(sys.argv[1])
    file, name, args = pickle.loads(message.read_bytes())
    message.write_bytes(pickle.dumps(runpy.run_path(file)[name](*args)))
