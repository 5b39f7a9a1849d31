"""Turn an error on any rank into one line from rank 0, and the exit of every rank.

The other ranks are usually inside a collective that will never finish, where no exception can reach them. So
the error goes through the store, and a thread on each rank watches for it and ends the process.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch.distributed as dist
from rich.console import Console

from narrowgauge.comm import CommError
from narrowgauge.core.errors import UserError, printable

_POLL_SECONDS = 0.25
# For a rank that is about to meet the same error, and can then leave in good order.
_GRACE_SECONDS = 1.0
# After this, rank 0 is taken to be dead.
_RANK_0_TIMEOUT_SECONDS = 5.0


@contextlib.contextmanager
def failing_together(store: dist.Store, rank: int) -> Iterator[None]:
    # A connection of its own: one that is waiting for a key serves no other thread.
    store = store.clone()  # type: ignore[attr-defined]
    finished, leaving = threading.Event(), threading.Lock()

    def watch() -> None:
        with contextlib.suppress(dist.DistError):
            while not finished.wait(_POLL_SECONDS):
                if store.check(["first"]):
                    time.sleep(_GRACE_SECONDS)
                    with leaving:
                        _leave(store, rank, None)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        with leaving:
            _leave(store, rank, error)
    finally:
        finished.set()
        watcher.join()


def _leave(store: dist.Store, rank: int, error: BaseException | None) -> NoReturn:
    """The first error to be posted is the cause; later ones may only be its effects."""
    own = None if error is None else _explain(error) or f"{type(error).__name__}: {error}"
    origin, message = rank, own
    try:
        with contextlib.suppress(dist.DistError):
            origin, message = json.loads(store.compare_set("first", "", json.dumps([rank, own])))
        if error is not None and origin == rank and _explain(error) is None:
            traceback.print_exception(error)
        if rank == 0 or (not _rank_0_reports(store) and origin == rank):
            where = "" if rank == 0 and message == own else f"rank {origin}: "
            print(f"error: {where}{printable(message or 'another rank failed')}", file=sys.stderr, flush=True)
            store.set("said", "")
    finally:
        with contextlib.suppress(OSError):
            # The live bar hides it.
            Console().show_cursor()
            sys.stdout.flush()
        # An orderly exit would wait for the unfinished collectives.
        os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _rank_0_reports(store: dist.Store) -> bool:
    """Wait for that, because torchrun ends rank 0 as soon as another rank exits."""
    deadline = time.monotonic() + _RANK_0_TIMEOUT_SECONDS
    with contextlib.suppress(dist.DistError):
        while time.monotonic() < deadline:
            if store.check(["said"]):
                return True
            time.sleep(0.02)
    return False


def _explain(error: BaseException) -> str | None:
    """None for an error that is a bug, and deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    # gloo reports a dead peer with a plain RuntimeError.
    if isinstance(error, CommError | dist.DistError) or (
        type(error) is RuntimeError and "gloo" in str(error)
    ):
        reason = str(error).partition("\n")[0]
        return f"communication failed, and any earlier checkpoint is kept: {reason}"
    return None
