"""A folder in torch.distributed.checkpoint's format, and the checksums of its files."""

import dataclasses
import enum
import pickle
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from narrowgauge.core.errors import UserError
from narrowgauge.core.files import explaining_failure, flush_to_disk
from narrowgauge.runtime.compat.distributed import layout_named
from narrowgauge.train.ranks import Ranks

_INDEX = ".metadata"
_BYTES_PER_READ = 1 << 24


def write_shards(folder: Path, state: dict[str, Tensor], ranks: Ranks) -> dict[str, int]:
    """Each rank writes its own part. Returns the CRC-32 of every file, once all are on the disk."""
    with explaining_failure(folder):
        try:
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder))
        except dcp.CheckpointException as failure:
            raise _cause(failure) from None
        own = [*folder.glob(f"__{ranks.rank}_*"), *([folder / _INDEX] if ranks.is_first else [])]
        checksums = {file.name: _checksum(file) for file in own}
        # torch flushes the files, but not their names.
        flush_to_disk(folder)
    return {name: value for part in ranks.all_gather(checksums) for name, value in part.items()}


def read_shards(
    folder: Path, checksums: dict[str, int], place_for: Callable[[str, torch.Size], Tensor], ranks: Ranks
) -> None:
    """Verify the files, then fill the tensor that `place_for` gives for each name and shape."""
    try:
        for name in sorted(checksums)[ranks.rank :: ranks.size]:
            if _checksum(folder / name) != checksums[name]:
                raise UserError(f"{folder} is damaged: {name} does not match its checksum")
        ranks.barrier()
        reader = _Reader(folder)
        stored = reader.read_metadata().state_dict_metadata
        state = {name: place_for(name, entry.size) for name, entry in stored.items()}
        try:
            # Each rank finds its own part, and torch warns of any load that does not communicate.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.load(state, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as failure:
            raise _cause(failure) from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename or folder}: {error.strerror or error}") from None
    except pickle.UnpicklingError as error:
        raise UserError(f"{folder} is not a narrowgauge checkpoint: {error}") from None


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while content := file.read(_BYTES_PER_READ):
            value = zlib.crc32(content, value)
    return value


def _cause(failure: dcp.CheckpointException) -> BaseException:
    """torch wraps every rank's error in one, and reports a full disk as a RuntimeError of its own."""
    error, _ = failure.failures[min(failure.failures)]
    return OSError("the disk may be full") if "inline_container" in str(error) else error


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, _INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    """torch's own reader would run any code that a downloaded checkpoint names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] in ("torch", "pathlib"):
            found = super().find_class(module, name)
            is_record = module.startswith("torch.distributed.checkpoint.") and (
                dataclasses.is_dataclass(found) or isinstance(found, enum.EnumType)
            )
            plain = (torch.Size, layout_named, type(Path()))
            if is_record or isinstance(found, torch.dtype) or found in plain:
                return found
        raise pickle.UnpicklingError(f"its index names {module}.{name}")
