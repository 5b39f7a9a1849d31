"""What surrounds every launch, planned or not: the current GPU, and who is watching."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from narrowgauge.runtime.compat.eager import current_gpu

log = logging.getLogger("narrowgauge")


class Launched(NamedTuple):
    kernel: str
    programs: int
    constants: dict[str, Any]  # tiles and the like, by the kernel's names for them
    is_replayed: bool


class _ThreadState(threading.local):
    has_context = False
    trace: Any = None  # the call that is being traced for a launch plan


this_thread = _ThreadState()
_watchers: list[Callable[[Launched], object]] = []


def enter_gpu(gpu: int) -> int | None:
    """Make it the current one. Returns the one to go back to, if that is another."""
    if (previous := current_gpu()) == gpu and this_thread.has_context:
        return None
    # Set even when it is current: a new thread has no CUDA context, and TMA descriptors need one.
    torch.cuda.set_device(gpu)
    this_thread.has_context = True
    return None if previous == gpu else previous


@contextlib.contextmanager
def watching_launches(watcher: Callable[[Launched], object]) -> Iterator[None]:
    """`watcher` is shown every launch of every thread, replayed or not."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def is_watched() -> bool:
    return bool(_watchers) or log.isEnabledFor(logging.DEBUG)


def report(launched: Launched) -> None:
    verb = "replayed" if launched.is_replayed else "launched"
    log.debug("%s %s on a grid of %d with %s", verb, launched.kernel, launched.programs, launched.constants)
    for watcher in _watchers.copy():
        watcher(launched)
