"""A `Quantized` in a safetensors file: our own format, and the weights of FP8 checkpoints."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowgauge.core.files import atomically
from narrowgauge.core.formats import E4M3, FORMATS
from narrowgauge.core.tensor_files import checksum, open_tensors

VERSION = "1"
_VERSION_KEY = "narrowgauge_quantized"
_SCALE_SUFFIX = "_scale_inv"
_WHOLE_MODEL, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"


Built = TypeVar("Built")


class Stored(NamedTuple):
    """A `Quantized`'s fields, with the dimension that was cast last in `data`."""

    data: Tensor
    scale: Tensor
    offs: Tensor | None
    decode_scale: Tensor | None
    format: str
    dim: int
    swizzled: bool


def save(q: Stored, path: str | os.PathLike[str]) -> None:
    data, scale = q.data, q.scale
    if FORMATS[q.format].is_micro:
        # Older safetensors know neither FP4 nor e8m0.
        data, scale = data.view(torch.uint8), scale.view(torch.uint8)
    parts = {"data": data, "scale": scale, "offs": q.offs, "decode_scale": q.decode_scale}
    tensors = {
        name: part.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, part in parts.items()
        if part is not None
    }
    layout = json.dumps({"format": q.format, "dim": q.dim, "swizzled": bool(q.swizzled)})
    header = {_VERSION_KEY: VERSION, "layout": layout, "crc32": _checksum(layout, tensors)}
    try:
        with atomically(Path(path)) as partial:
            save_file(tensors, partial, header)
    except SafetensorError as error:
        raise OSError(f"cannot write to {os.fspath(path)!r}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def load(
    build: Callable[..., Built], path: str | os.PathLike[str], name: str | None, device: torch.device
) -> Built:
    """`build` takes the fields by name, and checks them."""
    path = Path(path)
    if path.name == _SHARD_INDEX:
        path = path.parent
    with _Files() as files:
        if not path.is_dir() and _VERSION_KEY in files.header(path):
            if name is not None:
                raise ValueError(f"{str(path)!r} holds one Quantized, so name must be None; got {name!r}")
            return build(**_read_ours(files, path, device))
        return _load_weight(build, files, path, "weight" if name is None else name, device)


class _Files(contextlib.ExitStack):
    """Opens each file once, so that all reads see one version of it while another process saves."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[Path, Any] = {}

    def header(self, path: Path) -> dict[str, str]:
        return self._open(path).metadata() or {}

    def names(self, path: Path) -> list[str]:
        return list(self._open(path).keys())

    def tensor(self, path: Path, name: str) -> Tensor:
        with _explaining_damage(path):
            # A copy, since the original is mapped from a file that may change.
            return self._open(path).get_tensor(name).clone()

    def _open(self, path: Path) -> Any:
        if path not in self._opened:
            with _explaining_damage(path):
                self._opened[path] = self.enter_context(open_tensors(path))
        return self._opened[path]


@contextlib.contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{str(path)!r} is cut short, damaged or not a safetensors file: {error}") from None


def _checksum(layout: str, tensors: dict[str, Tensor]) -> str:
    sums = [(name, checksum(tensors[name])) for name in sorted(tensors)]
    return str(zlib.crc32(json.dumps([layout, sums]).encode()))


def _read_ours(files: _Files, path: Path, device: torch.device) -> dict[str, Any]:
    header = files.header(path)
    if header[_VERSION_KEY] != VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {header[_VERSION_KEY]!r}; this narrowgauge reads {VERSION}"
        )
    tensors = {name: files.tensor(path, name) for name in files.names(path)}
    if header.get("crc32") != _checksum(header.get("layout", ""), tensors):
        raise ValueError(f"{str(path)!r} is damaged: it does not match its checksum")
    layout = json.loads(header["layout"])
    if (spec := FORMATS.get(layout["format"])) is None:
        raise ValueError(f"{str(path)!r} holds {layout['format']!r}, which needs a newer narrowgauge")
    parts: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
    data, scale = parts.pop("data").view(spec.element.dtype), parts.pop("scale").view(spec.scale)
    if layout["swizzled"] and not spec.is_micro and scale.dim() > 1:
        scale = scale.mT.contiguous().mT
    return {"data": data if layout["dim"] == -1 else data.mT, "scale": scale, **layout, **parts}


def _load_weight(
    build: Callable[..., Built], files: _Files, path: Path, name: str, device: torch.device
) -> Built:
    weight = _find_tensor(files, path, name)
    if weight.dtype != E4M3:
        raise ValueError(f"{name!r} in {str(path)!r} must be {E4M3}; got {weight.dtype}")
    # Despite its name, this is the scale that the elements are multiplied by.
    scale = _find_tensor(files, path, name + _SCALE_SUFFIX)
    if not scale.is_floating_point():
        raise ValueError(
            f"{name + _SCALE_SUFFIX!r} in {str(path)!r} must be floating-point; got {scale.dtype}"
        )
    _check_block_size(path)
    try:
        return build(data=weight.to(device), scale=scale.float().to(device), format="fp8_128x128")
    except ValueError as error:
        raise ValueError(f"{name!r} in {str(path)!r} is not in 128x128 blocks: {error}") from None


def _check_block_size(path: Path) -> None:
    """The scales' shape cannot tell: other blocks may need just as many."""
    config = (path if path.is_dir() else path.parent) / "config.json"
    try:
        size = json.loads(config.read_bytes())["quantization_config"]["weight_block_size"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if size not in (None, [128, 128]):
        raise ValueError(f"weight_block_size in {str(config)!r} must be [128, 128]; got {size!r}")


def _find_tensor(files: _Files, path: Path, name: str) -> Tensor:
    """A weight and its scale may lie in different shards, so a shard's index counts too."""
    file = path / _WHOLE_MODEL if path.is_dir() else path
    index = file.with_name(_SHARD_INDEX)
    present: list[str] = []
    if file.exists() or file == path or not index.exists():
        present = files.names(file)
        if name in present:
            return files.tensor(file, name)
    shards = _read_index(index) if index.exists() else {}
    if shards and (file != path or file.name in shards.values()):
        present = list(shards)
        if name in shards:
            present = files.names(shard := index.parent / shards[name])
            if name in present:
                return files.tensor(shard, name)
    weights = [key.removesuffix(_SCALE_SUFFIX) for key in present if key.endswith(_SCALE_SUFFIX)]
    found = (
        f"it has {len(weights)} FP8 weights, such as {weights[0]!r}"
        if weights
        else f"no name ends in {_SCALE_SUFFIX}"
    )
    raise ValueError(f"{str(path)!r} has no tensor {name!r}; {found}")


def _read_index(index: Path) -> dict[str, str]:
    try:
        return {
            name: os.fspath(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{str(index)!r} is cut short, damaged or not an index of shards") from None
