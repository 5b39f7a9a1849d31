"""Repeating an operation's launches without running the Python that worked them out.

On a slow host that Python takes longer than a mid-sized product's kernels. So the second call with the same
sizes is recorded on a tape, and later ones only allocate and launch.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from narrowgauge.core.tape import Recorder, Tape

_MAX_KEYS = 512


class _ThreadState(threading.local):
    has_context = False
    recorder: "Recorder | None" = None


this_thread = _ThreadState()
_recording = threading.Lock()
_seen: set[Hashable] = set()
# None for calls that cannot be replayed.
_tapes: dict[Hashable, "Tape | None"] = {}


def replayable(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """For a function of tensors on one device, lists of them, and hashable values.

    What it does may depend on those values and on the tensors' layouts and alignment, and on nothing else.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> list[Tensor]:
        # Inside another recording, it is that one's tape which must see the launches.
        if this_thread.recorder is not None or not can_launch_on(arguments[0]):
            return function(*arguments)
        gpu = arguments[0].get_device()
        facts: list[Hashable] = [function, gpu]
        tensors: list[Tensor] = []
        _describe(arguments, facts, tensors)
        if (tape := _tapes.get(key := tuple(facts))) is not None:
            return tape.play(gpu, tensors) or function(*arguments)
        if key in _tapes:
            return function(*arguments)
        if key not in _seen:
            if len(_seen) >= _MAX_KEYS:
                forget()
            _seen.add(key)
            return function(*arguments)
        from narrowgauge.core.tape import record

        # torch's record of being in a dispatch mode is shared by all threads.
        with _recording:
            results, _tapes[key] = record(function, arguments, tensors)
        return results

    return call


def forget() -> None:
    _seen.clear()
    _tapes.clear()


def can_launch_on(tensor: Tensor) -> bool:
    return this_thread.has_context and tensor.is_cuda and tensor.get_device() == torch._C._cuda_getDevice()


def _describe(arguments: Sequence[Any], facts: list[Hashable], tensors: list[Tensor]) -> None:
    """Gathers the tensors too."""
    for value in arguments:
        if type(value) is list:
            facts.append(len(value))
            _describe(value, facts, tensors)
        elif isinstance(value, Tensor):
            tensors.append(value)
            facts.append((value.shape, value.stride(), value.dtype, value.data_ptr() % 16))
        else:
            facts.append(value)
