"""A launch, bound to its arguments so that repeating it is one call into C.

On the way there, Triton's launcher spends more time in Python than the driver takes, mostly on encoding TMA
descriptors. So we let it run once with its C function replaced, and keep what it would have passed. That
assumes nothing of those arguments, which differ between Triton's releases.
"""

import copy
import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

_caught = threading.local()


def bind(kernel: Any, programs: int, stream: int, arguments: Sequence[Any]) -> Callable[[], None]:
    """Launches nothing. The arguments must be plain values and addresses, or they are kept alive."""
    metadata = (kernel.function, kernel.packed_metadata, None, None, None)
    _catching_launcher(kernel)(programs, 1, 1, stream, *metadata, *arguments)
    return _caught.call


@functools.cache
def _catching_launcher(kernel: Any) -> Any:
    launcher = copy.copy(kernel.run)
    launcher.launch = _catching(launcher.launch)
    return launcher


def _catching(function: Any) -> Callable[..., None]:
    """Triton wraps the C function of a kernel that takes descriptors. Any other wrapper is caught whole."""
    if not isinstance(function, types.FunctionType) or "launcher" not in function.__code__.co_freevars:
        return lambda *arguments: setattr(_caught, "call", functools.partial(function, *arguments))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells["launcher"] = types.CellType(_catching(cells["launcher"].cell_contents))
    return types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))
