"""The record of a run: its settings, its text and what was measured. Stored as metrics.json."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from narrowgauge.core.errors import UserError
from narrowgauge.core.files import replacing
from narrowgauge.train.settings import Settings
from narrowgauge.train.text import Source

VERSION = 1


@dataclass(kw_only=True)
class Metrics:
    settings: Settings
    text: Source
    device: str
    device_name: str
    backend: str
    # One entry for each step taken.
    loss: list[float] = field(default_factory=list)
    gradient_norm: list[float] = field(default_factory=list)
    # Pairs of (steps taken, value).
    validation_loss: list[tuple[int, float]] = field(default_factory=list)
    tokens_per_second: list[tuple[int, float]] = field(default_factory=list)

    @property
    def steps_taken(self) -> int:
        return len(self.loss)

    @property
    def typical_speed(self) -> float:
        """Tokens a second. The median leaves out the steps that compiled kernels."""
        return statistics.median(speed for _, speed in self.tokens_per_second)

    def to_json(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_json(cls, content: bytes, origin: Path) -> "Metrics":
        try:
            fields = dict(json.loads(content))
            version = fields.pop("version")
            if version != VERSION:
                raise UserError(
                    f"{origin} has metrics of version {version}; this narrowgauge reads {VERSION}"
                )
            fields |= {"settings": Settings.from_json(fields["settings"]), "text": Source(**fields["text"])}
            for series in ("validation_loss", "tokens_per_second"):
                fields[series] = [(step, value) for step, value in fields[series]]
            return cls(**fields)
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{origin} is damaged, or was written by a newer narrowgauge") from None


def write_metrics(metrics: Metrics, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(metrics.to_json())


def read_metrics(path: Path) -> Metrics:
    try:
        return Metrics.from_json(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
