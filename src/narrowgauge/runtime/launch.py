"""The one place where kernels are launched, or written into a launch plan.

Triton's own dispatch takes longer than many of our kernels run, so each compiled kernel is found again by
what Triton specialized it on. In a trace, the same questions become the plan's guards.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from narrowgauge.runtime.compat import launcher
from narrowgauge.runtime.compat.eager import current_stream
from narrowgauge.runtime.compat.launcher import Specializes, is_hooked, run_compiled
from narrowgauge.runtime.context import Launched, enter_gpu, is_watched, log, report, this_thread
from narrowgauge.runtime.plans.symbols import Refused, Symbol, is_late, pin
from narrowgauge.runtime.plans.trace import HostCall, Send, Trace, assume

TRITON_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Launch(NamedTuple):
    """A kernel takes `arguments` (tensors, numbers, TMA descriptors or None), then `constants`."""

    kernel: triton.KernelInterface
    programs: int  # the grid is flat, since its other axes stop at 65,535
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...] = ()
    warps: int = 4
    stages: int = 3
    registers: int | None = None


_compiled: dict[tuple[Any, ...], Any] = {}
# By the kernel's id, since hashing one takes a lock. The kernel is kept so that its id stays its own.
_specializations: dict[int, tuple[triton.KernelInterface, list[Specializes] | None]] = {}


def launch(device: torch.device, call: Launch, is_replayed: bool = False) -> None:
    """Run a kernel on `device`'s current stream."""
    if call.programs == 0:
        return
    if this_thread.trace is not None:
        _record(this_thread.trace, device, call._replace(constants=pin(call.constants)))
        return
    previous = None if device.index is None else enter_gpu(device.index)
    try:
        _run(call, device.index)
    finally:
        if previous is not None:
            torch.cuda.set_device(previous)
    if is_watched():
        report(_describe(call, is_replayed))


def specialization(arguments: tuple[Any, ...], parameters: Iterable[Specializes] | None = None) -> list[Any]:
    """All that Triton learns from arguments when it compiles."""
    facts: list[Any] = []
    for value, (on_value, on_width) in zip(
        arguments, parameters or itertools.repeat(Specializes()), strict=False
    ):
        if type(value) is int or type(value) is Symbol:
            is_one = on_value and value == 1
            facts.append(is_one or (on_value and value % 16 == 0, on_width and -(2**31) <= value < 2**31))
        elif value is None or type(value) is float:
            facts.append(type(value))
        elif isinstance(value, torch.Tensor):
            facts.append((value.dtype, on_value and value.data_ptr() % 16 == 0))
        else:
            # Our descriptors' layouts follow from their dtype.
            facts.append((value.base.dtype, *value.block_shape))
    return facts


def _parameters(kernel: triton.KernelInterface) -> list[Specializes] | None:
    if id(kernel) not in _specializations:
        _specializations[id(kernel)] = kernel, launcher.read_specialization(kernel)
    return _specializations[id(kernel)][1]


def _key(call: Launch, gpu: int | None) -> tuple[Any, ...]:
    return id(call.kernel), gpu, *call[3:], *specialization(call.arguments, _parameters(call.kernel))


def _run(call: Launch, gpu: int | None) -> None:
    kernel, programs, arguments, constants, warps, stages, registers = call
    compiled = _compiled.get(key := _key(call, gpu))
    if compiled is None or is_hooked():
        # Triton has announced that it will stop fusing products and sums by default.
        options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
        if (compiled := kernel[(programs,)](*arguments, *constants, **options)) is not None:
            _compiled[key] = compiled
    else:
        run_compiled(compiled, programs, current_stream(gpu), (*arguments, *constants))


def _record(trace: Trace, device: torch.device, call: Launch) -> None:
    if assume(is_hooked):
        raise Refused("a profiler hooks Triton's launches")
    if device != trace.device or any(map(is_late, call.arguments)):
        raise Refused("it launches on a second device, or with a new tensor's address as a number")
    try:
        if _parameters(call.kernel) is None or (compiled := _compiled.get(_key(call, device.index))) is None:
            raise launcher.Unsupported("it is not compiled")
        direct = launcher.driver_call(compiled, (*call.arguments, *call.constants))
    except launcher.Unsupported as reason:
        log.debug("a plan leaves the launch of %s to Triton: %s", call.kernel.fn.__name__, reason)
        trace.add(HostCall(launch, (device, call, True)))
    else:
        trace.add(Send(direct, _describe(call, is_replayed=True), call.arguments))


def _describe(call: Launch, is_replayed: bool) -> Launched:
    function = call.kernel.fn
    names = function.__code__.co_varnames[len(call.arguments) :]
    return Launched(
        function.__name__, call.programs, dict(zip(names, call.constants, strict=False)), is_replayed
    )


def constants(count: int) -> tl.tuple:
    """0, 1, and so on, for a comprehension in a kernel to run over."""
    return tl.tuple([*map(tl.constexpr, range(count))])
