"""A `Quantized` in a safetensors file: our own format, and the weights of checkpoints."""

import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowgauge.core import checkpoint_configs, checkpoint_layouts
from narrowgauge.core.files import atomically
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.tensor_files import Checkpoint, TensorFile, checksum

# The second adds a decode scale for each row. Only such a file has it, so that older releases read the rest.
VERSIONS = ("1", "2")
_VERSION_KEY = "narrowgauge_quantized"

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
    version = VERSIONS[q.decode_scale is not None and q.decode_scale.dim() == data.dim()]
    header = {_VERSION_KEY: version, "layout": layout, "crc32": _checksum(layout, tensors)}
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
    with Checkpoint(Path(path)) as checkpoint:
        path = checkpoint.path
        if not path.is_dir() and _VERSION_KEY in checkpoint.open(path).metadata:
            if name is not None:
                raise ValueError(f"{str(path)!r} holds one Quantized, so name must be None; got {name!r}")
            return build(**_read_ours(checkpoint.open(path), path, device))
        return build(**_read_weight(checkpoint, "weight" if name is None else name, device))


def _checksum(layout: str, tensors: dict[str, Tensor]) -> str:
    sums = [(name, checksum(tensors[name])) for name in sorted(tensors)]
    return str(zlib.crc32(json.dumps([layout, sums]).encode()))


def _read_ours(file: TensorFile, path: Path, device: torch.device) -> dict[str, Any]:
    header = file.metadata
    if header[_VERSION_KEY] not in VERSIONS:
        raise ValueError(
            f"{str(path)!r} has format version {header[_VERSION_KEY]!r}; "
            f"this narrowgauge reads {' and '.join(VERSIONS)}"
        )
    tensors = {name: stored.read() for name, stored in file.tensors.items()}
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


def _read_weight(checkpoint: Checkpoint, name: str, device: torch.device) -> dict[str, Any]:
    if name in checkpoint:
        name = checkpoint_layouts.weight_name(name)
    config = checkpoint_configs.read_quantization_config(checkpoint.folder)
    checkpoint_configs.check_block_size(config, checkpoint.folder)
    has_blocks = checkpoint_configs.promises_blocks(config)
    fields = checkpoint_layouts.narrow_weight(checkpoint, name, has_blocks=has_blocks).read_fields()
    return {key: field.to(device) if isinstance(field, Tensor) else field for key, field in fields.items()}
