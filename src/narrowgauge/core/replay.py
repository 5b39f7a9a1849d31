"""Repeating an operation's launches without running the Python that worked them out.

On a slow host that Python takes longer than a mid-sized product's kernels. So the second call with the same
sizes is recorded on a tape, and later ones only allocate and launch.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from narrowgauge.runtime.compat.eager import count_dispatch_modes, guard_layouts, has_function_mode

if TYPE_CHECKING:
    from narrowgauge.core.tape import Recorder, Tape

_MAX_KEYS = 512
_ALIGNMENT = 16  # the most that a launch depends on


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

    Its first argument is a tensor, or a list that starts with one.
    What it does may depend on those values and on the tensors' layouts and alignment, and on nothing else.
    A kernel may reach a temporary only through its own arguments, since those decide how long it lives.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> list[Tensor]:
        return _run(function, arguments)[0]

    return call


class Shortcut:
    """A replayable `function(tensors, options)`, for a caller that keeps this beside its options.

    It finds its last tape again by a guard, which is quicker than a key.
    """

    def __init__(self, function: Callable[..., list[Tensor]], options: Hashable) -> None:
        self._function, self._options = function, options
        self._last: tuple[Any, Tape] | None = None

    def repeat(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """None unless the call is just like an earlier `run`, and so has no observer either."""
        if self._last is None or count_dispatch_modes() or has_function_mode():
            return None
        guards, tape = self._last
        if tape.is_forgotten or not (guards.check(*tensors) and can_launch_on(tensors[0])):
            return None
        return tape.play(tensors) if _are_aligned(tensors) else None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """No observer may be watching."""
        results, tape = _run(self._function, (list(tensors), self._options))
        if tape is not None and _are_aligned(tensors):
            self._last = (guard_layouts(tensors), tape)
        return results


def forget() -> None:
    for tape in filter(None, list(_tapes.values())):
        tape.is_forgotten = True
    _seen.clear()
    _tapes.clear()


def can_launch_on(tensor: Tensor) -> bool:
    return this_thread.has_context and tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()


def _run(
    function: Callable[..., list[Tensor]], arguments: Sequence[Any]
) -> tuple[list[Tensor], "Tape | None"]:
    """Also returns the call's tape, once it has one."""
    first = arguments[0][0] if type(arguments[0]) is list else arguments[0]
    # Inside another recording, it is that one's tape which must see the launches.
    if this_thread.recorder is not None or not can_launch_on(first):
        return function(*arguments), None
    facts: list[Hashable] = [function, first.get_device()]
    tensors: list[Tensor] = []
    _describe(arguments, facts, tensors)
    if (tape := _tapes.get(key := tuple(facts))) is not None:
        return (tape.play(tensors) or function(*arguments)), tape
    if key in _tapes:
        return function(*arguments), None
    if key not in _seen:
        if len(_seen) >= _MAX_KEYS:
            forget()
        _seen.add(key)
        return function(*arguments), None
    from narrowgauge.core.tape import record

    # torch's record of being in a dispatch mode is shared by all threads.
    with _recording:
        results, tape = record(function, arguments, tensors)
    _tapes[key] = tape
    return results, tape


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    return math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, tensors)) == _ALIGNMENT


def _describe(arguments: Sequence[Any], facts: list[Hashable], tensors: list[Tensor]) -> None:
    """Gathers the tensors too."""
    for value in arguments:
        if type(value) is list:
            facts.append(len(value))
            _describe(value, facts, tensors)
        elif isinstance(value, Tensor):
            tensors.append(value)
            facts.append((value.shape, value.stride(), value.dtype, value.data_ptr() % _ALIGNMENT))
        else:
            facts.append(value)
