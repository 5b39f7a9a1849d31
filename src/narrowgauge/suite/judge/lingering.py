"""Holding a rank back after its barriers, so that peers can overwrite what it has yet to read."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.compat.distributed import symmetric_handle_class
from narrowgauge.suite.judge import host_memory

_SECONDS, _CYCLES_A_SECOND = 0.1, 2e9
# Later pauses shrink, so that a call with a thousand barriers loses little more than a second.
_FULL_PAUSES = 8
# A solution may have imported the helpers under either name.
_HELPERS = ("utils.triton_utils", "narrowgauge.suite.utils.triton_utils")


@contextlib.contextmanager
def after_waits(device: torch.device) -> Iterator[None]:
    is_gpu, numbers = device.type == "cuda", itertools.count(1)

    def pause() -> None:
        seconds = _SECONDS / max(1, next(numbers) - _FULL_PAUSES + 1)
        if not is_gpu:
            time.sleep(seconds)
        elif not torch.cuda.is_current_stream_capturing():
            eager.sleep(int(seconds * _CYCLES_A_SECOND))

    def with_pause(wait: Callable[..., None]) -> Callable[..., None]:
        def waiting(*arguments: Any, **options: Any) -> None:
            wait(*arguments, **options)
            pause()

        return waiting

    handle = symmetric_handle_class() if is_gpu else host_memory.Handle
    with contextlib.ExitStack() as stack:
        for name in ("barrier", "wait_signal"):
            stack.enter_context(mock.patch.object(handle, name, with_pause(getattr(handle, name))))
        for name in _HELPERS:
            if not is_gpu and name in sys.modules:
                stack.enter_context(mock.patch.object(sys.modules[name], "_after_wait", pause))
        yield
