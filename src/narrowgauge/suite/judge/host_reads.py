"""Noting what would copy a value to the host, or wait for one. On the CPU, any tensor counts."""

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowgauge.runtime.compat.dispatcher import dispatch_mode
from narrowgauge.runtime.compat.subclasses import is_conversion
from narrowgauge.suite.judge import trees
from narrowgauge.suite.judge.usage import Usage

_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)
_BUILDERS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_ATEN = torch.ops.aten
_WRITES_BY_INDEX = (_ATEN.index_put, _ATEN.index_put_)


def _folders(*packages: str) -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(os.path.join(each, "") for spec in specs for each in spec.submodule_search_locations or ())


_PASSED_OVER = (*_folders("torch"), __file__)
# The interpreter, and what stands in for NCCL, work on the host by their nature.
_EXCUSED = _folders("triton", "narrowgauge.runtime", "narrowgauge.suite.judge")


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
            elif function in _BUILDERS:
                for x in trees.tensors([each for each in args if isinstance(each, list | tuple)]).values():
                    note("a list of tensors", x)
            # Given the number of classes, it reads its ids only on the CPU, to check them.
            classes = args[1] if len(args) > 1 else (kwargs or {}).get("num_classes", -1)
            if is_checked := function is torch.nn.functional.one_hot and classes != -1:
                in_one_hot.append(True)
            try:
                return function(*args, **(kwargs or {}))
            finally:
                if is_checked:
                    in_one_hot.pop()

    class Operators(dispatch_mode()):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # In inference mode, composite operators arrive whole.
            if torch.is_inference_mode_enabled():
                with self:
                    if (result := operator.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                        return result
            result = operator(*args, **(kwargs or {}))
            if _depends_on_values(operator, args, kwargs or {}):
                note(operator.overloadpacket.__name__.replace("_local_scalar_dense", "item"), args[0])
            elif device.type != "cpu" and _is_copy(operator) and result.is_cpu:
                for argument in args:
                    note("a copy", argument)
            return result

    # Compiled code would hide its operators, and some releases refuse to run it under these modes.
    with torch.compiler.set_stance("force_eager"), Functions(), Operators():
        yield


def _is_copy(operator: Any) -> bool:
    return is_conversion(operator) or operator.overloadpacket is _ATEN.copy_


def _depends_on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether its result is a number on the host, or has a shape that only the values can tell."""
    # A single value is written through a mask without counting its places.
    is_write = operator.overloadpacket in _WRITES_BY_INDEX and args[2].numel() > 1
    if is_write or operator is _ATEN.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})


def _is_excused() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_EXCUSED)
