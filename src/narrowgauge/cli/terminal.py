"""Output that may be lost, for commands whose product is a file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast


@contextlib.contextmanager
def outliving_terminal() -> Iterator[None]:
    """Drop what cannot be printed, as to a dead pipe, a closed terminal or a full disk, and go on."""
    _fill_closed_descriptors()
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        out, errors = (cast(TextIO, _Lossy(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            try:
                yield
            finally:
                out.flush()
                errors.flush()


def finishing(*files: Path | None) -> contextlib.AbstractContextManager[None]:
    """Outlive the terminal only with a file to write: otherwise the output is all that there is."""
    return outliving_terminal() if any(files) else contextlib.nullcontext()


class _Lossy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._giving_up_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._giving_up_on_failure():
            self._stream.flush()

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Python flushes the stream once more at exit, where a failure would change the status.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _fill_closed_descriptors() -> None:
    """After `2>&-`, the next file or socket would become descriptor 2, and receive C++'s warnings."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
