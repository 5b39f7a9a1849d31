"""Reading safetensors files and checkpoints of them, and the checksums that ours carry."""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

WHOLE_MODEL, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BOOL": torch.bool,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 10**8  # safetensors' own limit


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[safe_open]:
    """One version of the file, even if another process replaces it meanwhile."""
    with path.open("rb") as opened, _open_descriptor(opened.fileno()) as file:
        yield file


def _open_descriptor(descriptor: int) -> safe_open:
    # safetensors opens a name twice, needs it in UTF-8, and reports every failure as a missing file.
    return safe_open(f"/dev/fd/{descriptor}", framework="pt")


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a dense CPU tensor's dtype, shape and bytes."""
    layout = f"{tensor.dtype}{list(tensor.shape)}".encode()
    if not tensor.numel():
        return zlib.crc32(layout)
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(layout))


class StoredTensor(NamedTuple):
    """Where a tensor lies in an open file. Any thread can read it, straight into the memory that keeps it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    descriptor: int
    offset: int

    def __str__(self) -> str:
        return f"{self.name!r} in {str(self.path)!r}"

    def select(self, index: int) -> "StoredTensor":
        """Along the first dimension, which broadcasts."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._replace(shape=self.shape[1:], offset=self.offset + size * index * (self.shape[0] > 1))

    def read(self, *, pin_memory: bool = False) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu", pin_memory=pin_memory)
        self.read_into(out)
        return out

    def read_into(self, out: Tensor) -> None:
        """`out` is contiguous, on the host, and of as many bytes."""
        if not out.numel():
            return
        rest, offset = out.view(-1).view(torch.uint8).numpy().data, self.offset
        while rest:
            if not (count := os.preadv(self.descriptor, [rest], offset)):
                raise ValueError(f"{str(self.path)!r} was cut short while {self.name!r} was read")
            rest, offset = rest[count:], offset + count


class TensorFile(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, StoredTensor]


class Checkpoint(contextlib.ExitStack):
    """The tensors of a file or of a model's folder, by name. A shard brings the others of its index.

    Each file is opened once, so that all reads see one version of it while another process saves.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path.parent if path.name == SHARD_INDEX else path
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self._opened: dict[Path, TensorFile] = {}
        self._places: dict[str, Path] | None = None

    @property
    def places(self) -> dict[str, Path]:
        """The file of each tensor."""
        if self._places is None:
            file = self.folder / WHOLE_MODEL if self.path == self.folder else self.path
            has_index = (self.folder / SHARD_INDEX).exists()
            is_opened = file == self.path or file.exists() or not has_index
            own = dict.fromkeys(self.open(file).tensors, file) if is_opened else {}
            shards = read_index(self.folder / SHARD_INDEX) if has_index else {}
            paths = {shard: self.folder / shard for shard in set(shards.values())}
            is_member = file != self.path or file.name in paths
            self._places = {name: paths[shard] for name, shard in shards.items() if is_member} | own
        return self._places

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __getitem__(self, name: str) -> StoredTensor:
        path = self.places[name]
        try:
            return self.open(path).tensors[name]
        except FileNotFoundError as error:
            raise FileNotFoundError(
                error.errno, f"the shard that holds {name!r} is missing", str(path)
            ) from None
        except KeyError:
            raise ValueError(f"{str(path)!r} has no tensor {name!r}, though the index says so") from None

    def tensors(self) -> dict[str, StoredTensor]:
        """All of them, with any that the index leaves out. So every shard is opened and checked."""
        listed = {name: self[name] for name in self.places}
        for path, file in self._opened.items():
            for name in file.tensors.keys() - listed.keys():
                listed[name], self.places[name] = file.tensors[name], path
        return listed

    def open(self, path: Path) -> TensorFile:
        if (file := self._opened.get(path)) is None:
            file = self._opened[path] = _read_header(path, self.enter_context(path.open("rb")).fileno())
        return file


def read_index(index: Path) -> dict[str, str]:
    try:
        shards = {
            name: os.fspath(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        shards = {}
    if not shards:
        raise ValueError(f"{str(index)!r} is cut short, damaged or not an index of shards")
    return shards


def _read_header(path: Path, descriptor: int) -> TensorFile:
    """safetensors checks it, but does not tell where the tensors lie."""
    try:
        with _open_descriptor(descriptor) as checked:
            metadata = checked.metadata() or {}
    except SafetensorError as error:
        cause = _where_cut(descriptor) or error
        raise ValueError(f"{str(path)!r} is cut short, damaged or not a safetensors file: {cause}") from None
    start, entries = _entries(descriptor)
    tensors = {}
    for name, entry in entries.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name!r} in {str(path)!r} is {entry['dtype']}, which narrowgauge cannot read")
        shape = entry["shape"]
        if entry["dtype"] == "F4":  # It counts elements, where torch counts pairs.
            shape[-1] //= 2
        tensors[name] = StoredTensor(
            name, dtype, tuple(shape), path, descriptor, start + entry["data_offsets"][0]
        )
    return TensorFile(metadata, tensors)


def _entries(descriptor: int) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry in the header."""
    length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    entries = json.loads(os.pread(descriptor, min(length, _LONGEST_HEADER), 8))
    entries.pop("__metadata__", None)
    return 8 + length, entries


def _where_cut(descriptor: int) -> str | None:
    size = os.fstat(descriptor).st_size
    if os.pread(descriptor, 23, 0) == b"version https://git-lfs":
        return "it is a Git LFS pointer, so the file itself was never downloaded"
    try:
        start, entries = _entries(descriptor)
        ends = sorted((start + entry["data_offsets"][1], name) for name, entry in entries.items())
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
        return None
    lost = [name for end, name in ends if end > size]
    return f"it has {size:,} of {ends[-1][0]:,} bytes, and ends in {lost[0]!r}" if lost else None
