"""Finding problems: ours by number, and anyone's by file."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from narrowgauge.suite.contract import Draw, Rules

_FILE_NAME = re.compile(r"p?([0-9]+)_(\w+)\.py")


@dataclass(frozen=True)
class Problem:
    number: int
    name: str
    _module: ModuleType

    @property
    def statement(self) -> str:
        return self._module.__doc__ or ""

    @property
    def reference(self) -> Callable[..., Any]:
        return self._module.reference

    @property
    def inputs(self) -> Callable[[Draw], tuple[Any, ...]]:
        return self._module.inputs

    @property
    def rules(self) -> Rules:
        return getattr(self._module, "RULES", Rules())

    @property
    def solution(self) -> Callable[..., Any]:
        """Ours, which has the reference's signature."""
        return importlib.import_module(self._module.__name__.replace(".problems.", ".solutions.")).solution


def problem(number: int) -> Problem:
    files = own_files()
    if number not in files:
        raise ValueError(f"number must be one of {', '.join(map(str, files))}; got {number!r}")
    module = importlib.import_module(f"narrowgauge.suite.problems.{files[number].stem}")
    return Problem(number, files[number].stem.partition("_")[2], module)


def own_files() -> dict[int, Path]:
    matches = (
        (_FILE_NAME.fullmatch(path.name), path) for path in Path(__file__).with_name("problems").iterdir()
    )
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
