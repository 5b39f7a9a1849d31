"""The checkpoint: one safetensors file with the trainer's state, the run's metrics and checksums."""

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
from narrowgauge.train.metrics import Metrics

VERSION = "1"
_VERSION_KEY = "narrowgauge_checkpoint"
# The metrics' JSON is stored as a tensor of bytes: it grows with the run, and the header has a size limit.
_METRICS = "metrics"


def save_checkpoint(path: Path, metrics: Metrics, state: dict[str, Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    tensors[_METRICS] = torch.frombuffer(bytearray(metrics.to_json()), dtype=torch.uint8)
    with ThreadPoolExecutor() as pool:
        checksums = dict(zip(tensors, pool.map(checksum, tensors.values()), strict=True))
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {_VERSION_KEY: VERSION, "crc32": json.dumps(checksums)})
        except SafetensorError as error:
            raise UserError(f"cannot write to {path}: {error}") from None


def load_metrics(path: Path) -> Metrics:
    with _opened(path) as (_, read):
        content = read(_METRICS).numpy().tobytes()
    return Metrics.from_json(content, path)


def load_state(path: Path) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, so that the host never needs room for all of them."""
    with _opened(path) as (names, read):
        for name in names:
            if name != _METRICS:
                yield name, read(name)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
    """Yield the tensors' names, and a function that reads and verifies one."""
    try:
        with open_tensors(path) as file:
            header = file.metadata() or {}
            version = header[_VERSION_KEY]
            if version != VERSION:
                raise UserError(
                    f"{path} is a checkpoint of version {version}; this narrowgauge reads {VERSION}"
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
