"""A run's folder: which one, and who may write to it."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.core.errors import UserError
from narrowgauge.core.files import explaining_failure

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
PLOT = "loss.png"

_RUNS = Path("runs")
_SHARDS = "checkpoint-shards-"


def new_folder() -> Path:
    """Create the next numbered folder under runs/."""
    with explaining_failure(_RUNS):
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


def shards_folder(folder: Path, step: int) -> Path:
    return folder / f"{_SHARDS}{step}"


def check_unused(folder: Path) -> None:
    for name in (CHECKPOINT, METRICS, PLOT, *(shards.name for shards in _all_shards(folder))):
        if os.path.lexists(folder / name):
            ways = "--resume, --overwrite" if name == CHECKPOINT else "--overwrite"
            raise UserError(f"{folder} already holds a run ({name}); use {ways} or another --out")


def check_resumable(folder: Path) -> None:
    if not os.path.lexists(folder / CHECKPOINT):
        raise UserError(f"there is no checkpoint to resume in {folder}")


def remove_run(folder: Path) -> None:
    """Delete a run's own files, and nothing else in its folder."""
    with explaining_failure(folder):
        for name in (CHECKPOINT, METRICS, PLOT):
            (folder / name).unlink(missing_ok=True)
    remove_shards(folder)


def remove_shards(folder: Path, keep: Path | None = None) -> None:
    """Delete the shards of earlier checkpoints, and of saves that were cut short."""
    for shards in _all_shards(folder):
        if shards != keep:
            with explaining_failure(shards):
                shards.unlink() if shards.is_symlink() else shutil.rmtree(shards)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other runs out of it. The lock dies with the process."""
    with explaining_failure(folder):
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


def _all_shards(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{_SHARDS}*") if re.fullmatch(f"{_SHARDS}[0-9]+", path.name)]


def _numbered_folders() -> dict[int, Path]:
    return {int(path.name): path for path in _RUNS.glob("*") if path.name.isdecimal() and path.is_dir()}
