"""Loading other people's Python files, as editors save them and as models write them."""

import itertools
import os
import re
import sys
from pathlib import Path
from types import ModuleType

_FENCE = re.compile(
    rb"^([ \t]*)(`{3,})[^`\n]*\n(.*?)(?:^\1? {0,3}\2`*[ \t\r]*$|\Z)", re.MULTILINE | re.DOTALL
)
_DEFINITION = re.compile(rb"^(def solution\b|solution\s*=)", re.MULTILINE)
_numbers = itertools.count()
WIDE_ENCODING = "holds NUL bytes, as text in UTF-16 or UTF-32 does; save it as UTF-8"


def unfenced(text: bytes) -> bytes:
    """Python stays as it is. Of Markdown, the last block that defines `solution`, or else the longest."""
    try:
        compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        blocks = [
            _dedented(match[3], match[1]) for match in _FENCE.finditer(text.removeprefix(b"\xef\xbb\xbf"))
        ]
        defining = [block for block in blocks if _DEFINITION.search(block)]
        return defining[-1] if defining else max(blocks, key=len, default=text)
    return text


def _dedented(block: bytes, indent: bytes) -> bytes:
    """Code in a list's item is indented as its fence is, unless its first line shows otherwise."""
    if not block.lstrip(b"\r\n").startswith(indent):
        return block
    return b"".join(line.removeprefix(indent) for line in block.splitlines(keepends=True))


def check_encoding(code: bytes, path: Path) -> None:
    """Python's own words for this are "null bytes"."""
    if b"\0" in code:
        raise ValueError(f"{path} {WIDE_ENCODING}")


def load(path: Path) -> ModuleType:
    """Run a file as a new module. No bytecode is cached, since it may change within a second."""
    source = path.read_bytes()
    check_encoding(source, path)
    code = compile(source, str(path), "exec", dont_inherit=True)
    # With line information, Triton writes a kernel's file name into its PTX, where ptxas takes only ASCII.
    if not all(file.name.isascii() for file in (path, *path.parent.glob("*.py"))):
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    module = ModuleType(f"narrowgauge_file_{next(_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module


def allow_imports_beside(path: Path) -> None:
    """Last on the path, so that a neighbour cannot hide an installed package."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
