"""Reading one file of a corpus, which may be compressed."""

import bz2
import functools
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from narrowgauge.core.errors import UserError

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


def read_text(file: Path) -> bytes:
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
