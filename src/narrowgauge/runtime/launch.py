"""The one place where kernels are launched.

Triton's own dispatch takes longer than many of our kernels run, so each compiled kernel is remembered under
a key that is quicker to build and at least as fine as Triton's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from narrowgauge.core.replay import this_thread
from narrowgauge.runtime.compat.eager import current_stream
from narrowgauge.runtime.compat.launcher import is_hooked, run_compiled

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


def launch(device: torch.device, call: Launch) -> None:
    """Run a kernel on `device`'s current stream."""
    if call.programs == 0:
        return
    index = device.index
    if index is None:
        _run(call, None)
    elif (previous := torch.cuda.current_device()) == index and this_thread.has_context:
        _run(call, index)
    else:
        # Set even when it is current: a new thread has no CUDA context, and TMA descriptors need one.
        torch.cuda.set_device(index)
        this_thread.has_context = True
        try:
            _run(call, index)
        finally:
            if previous != index:
                torch.cuda.set_device(previous)


def specialization(arguments: tuple[Any, ...]) -> list[Any]:
    """All that Triton learns from arguments when it compiles."""
    facts: list[Any] = []
    for value in arguments:
        if type(value) is int:
            facts.append(1 if value == 1 else (value % 16 == 0, -(2**31) <= value < 2**31))
        elif value is None or type(value) is float:
            facts.append(type(value))
        elif isinstance(value, torch.Tensor):
            facts.append((value.dtype, value.data_ptr() % 16 == 0))
        else:
            # Our descriptors' layouts follow from their dtype.
            facts.append((value.base.dtype, *value.block_shape))
    return facts


def _run(call: Launch, gpu: int | None) -> None:
    kernel, programs, arguments, constants, warps, stages, registers = call
    key = (id(kernel), gpu, constants, warps, stages, registers, *specialization(arguments))
    compiled = _compiled.get(key)
    if compiled is None or is_hooked():
        # Triton has announced that it will stop fusing products and sums by default.
        options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
        compiled = kernel[(programs,)](*arguments, *constants, **options)
        if gpu is not None:
            _compiled[key] = compiled
    else:
        run_compiled(compiled, programs, current_stream(gpu), (*arguments, *constants))
    if this_thread.recorder is not None:
        this_thread.recorder.add_launch(compiled, programs, (*arguments, *constants))


def constants(count: int) -> tl.tuple:
    """0, 1, and so on, for a comprehension in a kernel to run over."""
    return tl.tuple([*map(tl.constexpr, range(count))])
