"""Writing files so that a crash loses nothing, and a failure is one clear line."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from narrowgauge.core.errors import UserError


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, then move it onto `path`. A crash leaves the old file or the new one."""
    # A folder, so that the next save also clears whatever temporary files a killed writer left.
    scratch = path.with_name(f".{path.name}.partial")
    partial = scratch / path.name
    with _owning(scratch):
        yield partial
        _follow_umask(partial)
        flush_to_disk(partial)
        partial.replace(path)
        flush_to_disk(path.parent)


@contextlib.contextmanager
def filling(folder: Path, last: Sequence[str]) -> Iterator[Path]:
    """Yield a folder to write to, then move its files into `folder`. Those in `last` mark it as whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with _owning(scratch := folder / ".partial"):
        for stale in scratch.glob("*.*"):
            stale.unlink()
        yield scratch
        others = [path for path in scratch.iterdir() if path.name not in last]
        paths = [*others, *(scratch / name for name in last)]
        for path in paths:
            if path.is_file():
                _follow_umask(path)
            flush_to_disk(path)
        for path in paths:
            path.replace(folder / path.name)
            flush_to_disk(folder)


def _follow_umask(file: Path) -> None:
    """safetensors ignores the umask; the file's scratch folder has followed it."""
    with contextlib.suppress(PermissionError):
        file.chmod(file.parent.stat().st_mode & 0o666)


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Make a folder, and remove it afterwards. Writers of one path take turns."""
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                break
        os.close(descriptor)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomically`, for commands."""
    with explaining_failure(path), atomically(path) as partial:
        yield partial


def check_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    if path.is_dir():
        raise UserError(f"cannot write to {path}: it is a directory")
    with explaining_failure(path), tempfile.TemporaryFile(dir=path.parent):
        pass


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise UserError(f"cannot write to {path}: it is not a directory") from None
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror or error}") from None
