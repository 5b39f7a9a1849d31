"""Noting what would copy a value to the host, or wait for one. On the CPU, any tensor counts."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowgauge.runtime.compat.dispatcher import dispatch_mode
from narrowgauge.suite.judge.usage import Usage

_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)
_ATEN = torch.ops.aten
_TORCH = os.path.dirname(torch.__file__)
# The interpreter, and what stands in for NCCL, work on the host by their nature.
_EXCUSED = tuple(
    f"{os.sep}{os.path.join(*parts)}{os.sep}" for parts in (["triton"], ["runtime"], ["suite", "judge"])
)


@contextlib.contextmanager
def watching(device: torch.device, usage: Usage) -> Iterator[None]:
    in_one_hot: list[bool] = []

    def note(name: str, x: Any) -> None:
        if torch.is_tensor(x) and x.device == device and not (usage.is_inside or in_one_hot or _is_excused()):
            usage.host_reads.append(name)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in _READS:
                note(function.__name__, args[0])
            # Only on the CPU does it read its ids, to check them.
            if is_checked := function is torch.nn.functional.one_hot and len(args) + len(kwargs or ()) == 2:
                in_one_hot.append(True)
            try:
                return function(*args, **(kwargs or {}))
            finally:
                if is_checked:
                    in_one_hot.pop()

    class Operators(dispatch_mode()):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            if _depends_on_values(operator, args, kwargs or {}):
                note(operator.overloadpacket.__name__.replace("_local_scalar_dense", "item"), args[0])
            elif device.type != "cpu" and torch.is_tensor(result) and result.is_cpu:
                for argument in args:
                    note("a copy", argument)
            return result

    with Functions(), Operators():
        yield


def _depends_on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether its result is a number on the host, or has a shape that only the values can tell."""
    if operator is _ATEN.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})


def _is_excused() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith((_TORCH, __file__)):
        frame = frame.f_back
    caller = "" if frame is None else frame.f_code.co_filename
    return ("narrowgauge" in caller or "site-packages" in caller) and any(each in caller for each in _EXCUSED)
