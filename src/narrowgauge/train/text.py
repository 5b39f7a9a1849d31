"""The bytes to train on, and their split into training and validation sequences."""

import hashlib
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train.corpus import read_text
from narrowgauge.train.presets import Preset

# At most one byte in this many is held out.
_HOLD_OUT_ONE_IN = 10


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
        content = b"".join(map(read_text, files)) if files else _read_standard_library()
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
