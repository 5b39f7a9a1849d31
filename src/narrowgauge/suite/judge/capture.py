"""Other programs' text, made safe to show."""

from narrowgauge.core.errors import printable

_LIMIT = 4000


class Capture:
    """Keeps the start and the end of a stream, however long."""

    def __init__(self) -> None:
        self._kept, self._dropped = b"", 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - _LIMIT) > 0:
            self._kept = self._kept[: _LIMIT // 2] + self._kept[-_LIMIT // 2 :]
            self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        text = (self._kept[: _LIMIT // 2] + gap + self._kept[_LIMIT // 2 :]).decode(errors="replace")
        return "\n".join(map(printable, text.replace("\r\n", "\n").expandtabs(4).rstrip().split("\n")))


def plain(text: str) -> str:
    capture = Capture()
    capture.add(text.encode(errors="backslashreplace"))
    return capture.text()
