"""The bytes to train on: read from plain or compressed files, and split into training and validation."""

import bz2
import functools
import hashlib
import lzma
import os
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train.presets import Preset

# At most one byte in this many is held out.
_HOLD_OUT_ONE_IN = 10
_CHUNK_BYTES = 2**16


class _Codec(NamedTuple):
    name: str
    suffix: str
    magic: bytes  # a pattern
    decompressor: Callable[[], Any]


_CODECS = (
    _Codec("gzip", ".gz", rb"\x1f\x8b\x08", functools.partial(zlib.decompressobj, 16 + zlib.MAX_WBITS)),
    _Codec("xz", ".xz", rb"\xfd7zXZ\0", lzma.LZMADecompressor),
    _Codec("bzip2", ".bz2", rb"BZh[1-9]1AY&SY", bz2.BZ2Decompressor),
)
# Any bytes would train, so these are told by how they begin.
_NOT_TEXT = {
    "a zip archive": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
    "a tar archive": rb".{257}ustar(  )?\0",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "Zstandard data": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "LZ4 data": rb"\x04\x22\x4d\x18",
    "a Parquet table": rb"PAR1\x15",
    # A file, or a stream, which is what the datasets library saves.
    "an Arrow table": rb"ARROW1\0\0|\xff{4}.{3}\0[\x04-\x20]\0\0\0",
} | {f"{codec.name} data": codec.magic for codec in _CODECS}


@dataclass(frozen=True)
class Source:
    """Where a text came from, and enough to recognize it again. No files means the standard library."""

    files: list[str]
    size: int
    sha256: str


class Text:
    """A text cut into equal stretches, each ending in one window that is held out for validation.

    A window is a sequence and the byte after it. Batches are int64, (sequences, sequence_length + 1).
    """

    def __init__(self, files: Sequence[Path], config: Preset) -> None:
        content = b"".join(map(_read_file, files)) if files else _read_standard_library()
        self._window = config.sequence_length + 1
        needed = _HOLD_OUT_ONE_IN * self._window
        if len(content) < needed:
            name = " + ".join(map(str, files)) or "the standard library's source"
            raise UserError(f"{name} is too short: this preset needs {needed:,} bytes; got {len(content):,}")
        digest = hashlib.sha256(content).hexdigest()
        self.source = Source([str(file.absolute()) for file in files], len(content), digest)
        self._bytes = np.frombuffer(content, dtype=np.uint8)
        self._batch_size = config.batch_size
        self._stretches = min(config.validation_sequences, len(content) // needed)
        self._stretch = len(content) // self._stretches

    def training_batch(self, seed: int, step: int) -> torch.Tensor:
        """A function of its arguments alone, so resuming needs no generator state."""
        generator = np.random.default_rng([step, seed])
        stretches = generator.integers(self._stretches, size=self._batch_size)
        starts = generator.integers(self._stretch - 2 * self._window, size=self._batch_size, endpoint=True)
        return self._windows(stretches * self._stretch + starts)

    def validation_batches(self) -> Iterator[torch.Tensor]:
        starts = np.arange(1, self._stretches + 1) * self._stretch - self._window
        for first in range(0, len(starts), self._batch_size):
            yield self._windows(starts[first : first + self._batch_size])

    def _windows(self, starts: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._bytes[starts[:, None] + np.arange(self._window)].astype(np.int64))


def _read_standard_library() -> bytes:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name not in ("site-packages", "dist-packages")]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    # Distributions leave links here that may dangle.
    return b"".join(file.read_bytes() for file in sorted(files) if os.access(file, os.R_OK))


def _read_file(file: Path) -> bytes:
    try:
        content = file.read_bytes()
    except IsADirectoryError:
        raise UserError(f"{file} is a directory; name the text files in it") from None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    codec = _find_codec(file, content)
    if codec is not None:
        try:
            content = _decompress(content, codec)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{file} is cut short, damaged or not {codec.name} data: {error}") from None
    if not content:
        raise UserError(f"{file} is empty")
    for kind, magic in _NOT_TEXT.items():
        if re.match(magic, content, re.DOTALL):
            within = f" within {codec.name}" if codec else ""
            raise UserError(f"{file} is {kind}{within}; extract its text to a plain, .gz, .xz or .bz2 file")
    return content


def _find_codec(file: Path, content: bytes) -> _Codec | None:
    """A pipe has no suffix, and a damaged file may have lost its magic number."""
    by_magic = (codec for codec in _CODECS if re.match(codec.magic, content))
    by_suffix = (codec for codec in _CODECS if file.suffix.lower() == codec.suffix)
    return next(by_magic, None) or next(by_suffix, None)


def _decompress(content: bytes, codec: _Codec) -> bytes:
    """`bz2.decompress` and `lzma.decompress` silently stop at a damaged stream, unless it is the first."""
    parts, stream = [], codec.decompressor()
    for start in range(0, len(content), _CHUNK_BYTES):
        chunk = content[start : start + _CHUNK_BYTES]
        # Zeros may pad a stream.
        while chunk := chunk.lstrip(b"\0") if stream.eof else chunk:
            stream = codec.decompressor() if stream.eof else stream
            parts.append(stream.decompress(chunk))
            chunk = stream.unused_data
    if content and not stream.eof:
        raise EOFError("it ends in the middle of a stream")
    return b"".join(parts)
