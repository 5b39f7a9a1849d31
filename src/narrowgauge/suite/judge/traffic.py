"""Watching a call: its library collectives, our kernels, and the bytes that it sends to other ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from narrowgauge.comm.traffic import metering
from narrowgauge.runtime.compat.distributed import symmetric_memory
from narrowgauge.runtime.context import watching_launches
from narrowgauge.suite.judge import library_traffic
from narrowgauge.suite.judge.usage import Usage

_has_peer_memory = False


def has_peer_memory() -> bool:
    return _has_peer_memory


def notice_peer_memory() -> None:
    """Before a solution is imported. What it does with its peers' memory cannot be seen from here."""
    rendezvous = symmetric_memory().rendezvous

    @functools.wraps(rendezvous)
    def noticing(*arguments: Any, **options: Any) -> Any:
        global _has_peer_memory
        _has_peer_memory = True
        return rendezvous(*arguments, **options)

    symmetric_memory().rendezvous = noticing


@contextlib.contextmanager
def watching() -> Iterator[Usage]:
    """It leaves no hook behind, so timed calls pay nothing."""
    usage = Usage()
    with contextlib.ExitStack() as stack:
        library_traffic.watch(usage, stack)
        stack.enter_context(metering(usage))
        stack.enter_context(watching_launches(lambda launched: usage.kernels.add(launched.kernel)))
        yield usage
    usage.is_partial |= _has_peer_memory
