"""The checkpoint: one safetensors file with the run's metrics, checksums and the trainer's state.

Several ranks write the state as a folder of shards, and the file names that folder instead. Either way,
replacing the file is what makes a checkpoint the run's, so there is never more than one.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowgauge.core.errors import UserError
from narrowgauge.core.files import replacing
from narrowgauge.core.tensor_files import checksum, open_tensors
from narrowgauge.train.folder import remove_shards, shards_folder
from narrowgauge.train.metrics import Metrics
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.shards import read_shards, write_shards
from narrowgauge.train.trainer import Trainer

VERSION, SHARDED_VERSION = "1", "2"
_VERSION_KEY = "narrowgauge_checkpoint"
# The metrics' JSON is stored as a tensor of bytes: it grows with the run, and the header has a size limit.
_METRICS = "metrics"
# The JSON of each shard file's checksum.
_SHARDS = "shards"


def save_checkpoint(path: Path, metrics: Metrics, state: dict[str, Tensor], ranks: Ranks) -> None:
    if ranks.size == 1:
        _write(path, metrics, state, VERSION)
        remove_shards(path.parent)
        return
    # Named by the step, so it is never the folder of the checkpoint that is being replaced.
    folder = shards_folder(path.parent, metrics.steps_taken)
    checksums = write_shards(folder, state, ranks)
    if ranks.is_first:
        _write(path, metrics, {_SHARDS: _as_tensor(json.dumps(checksums).encode())}, SHARDED_VERSION)
        remove_shards(path.parent, keep=folder)


def load_metrics(path: Path) -> Metrics:
    with _opened(path) as (_, read):
        content = read(_METRICS).numpy().tobytes()
    return Metrics.from_json(content, path)


def restore(path: Path, step: int, trainer: Trainer, ranks: Ranks) -> None:
    """Give the trainer the state that was saved after `step` steps, however many ranks saved it."""
    with _opened(path) as (names, read):
        checksums = dict(json.loads(read(_SHARDS).numpy().tobytes())) if _SHARDS in names else None
    if checksums is None:
        trainer.load_state(load_state(path))
    else:
        read_shards(shards_folder(path.parent, step), checksums, trainer.place_for, ranks)


def load_state(path: Path) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, so that the host never needs room for all of them."""
    with _opened(path) as (names, read):
        for name in names:
            if name != _METRICS:
                yield name, read(name)


def _write(path: Path, metrics: Metrics, state: dict[str, Tensor], version: str) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    tensors[_METRICS] = _as_tensor(metrics.to_json())
    with ThreadPoolExecutor() as pool:
        checksums = dict(zip(tensors, pool.map(checksum, tensors.values()), strict=True))
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {_VERSION_KEY: version, "crc32": json.dumps(checksums)})
        except SafetensorError as error:
            raise UserError(f"cannot write to {path}: {error}") from None


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
    """Yield the tensors' names, and a function that reads and verifies one."""
    try:
        with open_tensors(path) as file:
            header = file.metadata() or {}
            version = header[_VERSION_KEY]
            if version not in (VERSION, SHARDED_VERSION):
                raise UserError(
                    f"{path} is a checkpoint of version {version}; "
                    f"this narrowgauge reads {VERSION} and {SHARDED_VERSION}"
                )
            checksums = dict(json.loads(header["crc32"]))

            def read(name: str) -> Tensor:
                tensor = file.get_tensor(name)
                if checksum(tensor) != checksums[name]:
                    raise UserError(f"{path} is damaged: {name} does not match its checksum")
                return tensor

            yield sorted({*checksums, *file.keys()}), read
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, cut short or not a narrowgauge checkpoint") from None
