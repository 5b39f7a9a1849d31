"""A setting that `with` blocks change."""

import contextlib
import threading
from collections.abc import Iterator


class Switch:
    """Process-wide, like torch's back-end flags: autograd recomputes checkpoints in its own threads."""

    def __init__(self) -> None:
        self.value: str | None = None
        # The blocks that are open, oldest first. Those of different threads may close in any order.
        self._open_blocks: dict[object, str] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def set_to(self, value: str) -> Iterator[None]:
        block = object()
        with self._lock:
            self._open_blocks[block] = self.value = value
        try:
            yield
        finally:
            with self._lock:
                del self._open_blocks[block]
                self.value = next(reversed(self._open_blocks.values()), None)
