"""A run's folder: which one, who may write to it, and how its files are replaced."""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.core.errors import UserError

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
PLOT = "loss.png"

_RUNS = Path("runs")


def new_folder() -> Path:
    """Create the next numbered folder under runs/."""
    with _explaining_failure(_RUNS):
        _RUNS.mkdir(exist_ok=True)
        numbers = itertools.count(max(_numbered_folders(), default=0) + 1)
        while True:
            folder = _RUNS / f"{next(numbers):03d}"
            # A run that starts at the same moment may take the number first.
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder


def latest_folder() -> Path:
    folders = _numbered_folders()
    if not folders:
        raise UserError(f"there is no numbered run under {_RUNS}/ to resume; name its folder with --out")
    return folders[max(folders)]


def check_unused(folder: Path) -> None:
    for name in (CHECKPOINT, METRICS, PLOT):
        if os.path.lexists(folder / name):
            raise UserError(
                f"{folder} already holds a run ({name}); use --resume, --overwrite or another --out"
            )


def check_resumable(folder: Path) -> None:
    if not os.path.lexists(folder / CHECKPOINT):
        raise UserError(f"there is no checkpoint to resume in {folder}")


def remove_run(folder: Path) -> None:
    """Delete a run's own files, and nothing else in its folder."""
    with _explaining_failure(folder):
        for name in (CHECKPOINT, METRICS, PLOT):
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other runs out of it. The lock dies with the process."""
    with _explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder, which is no reason not to train.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another run is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, then move it onto `path`. A crash leaves the old file or the new one."""
    # A folder, so that the next save also clears whatever temporary files a killed writer left.
    scratch = path.with_name(f".{path.name}.partial")
    partial = scratch / path.name
    with _explaining_failure(path):
        scratch.mkdir(exist_ok=True)
        try:
            yield partial
            # safetensors ignores the umask; the folder has followed it.
            with contextlib.suppress(PermissionError):
                partial.chmod(scratch.stat().st_mode & 0o666)
            _flush_to_disk(partial)
            partial.replace(path)
            _flush_to_disk(path.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _numbered_folders() -> dict[int, Path]:
    return {int(path.name): path for path in _RUNS.glob("*") if path.name.isdecimal() and path.is_dir()}


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise UserError(f"cannot write to {path}: it is not a directory") from None
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror or error}") from None
