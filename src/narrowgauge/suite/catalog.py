"""Finding problems: ours by number, and anyone's by file."""

import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from narrowgauge.suite import sources
from narrowgauge.suite.contract import Draw, Rules

_FILE_NAME = re.compile(r"p?([0-9]+)_(\w+)\.py")
_OWN_FOLDER = Path(__file__).resolve().with_name("problems")


class Entry(NamedTuple):
    """What is known of a problem without running its file."""

    number: int
    name: str
    path: Path

    @property
    def is_own(self) -> bool:
        return self.path.parent == _OWN_FOLDER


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
        """The one in the problem's file, or else ours. It has the reference's signature."""
        module = self._module
        folder, _, stem = module.__name__.rpartition(".")
        if not hasattr(module, "solution") and folder == "narrowgauge.suite.problems":
            name = f"narrowgauge.suite.solutions.{stem}"
            module = importlib.import_module(name) if importlib.util.find_spec(name) else module
        if not hasattr(module, "solution"):
            raise AttributeError(f"{module.__file__} defines no `solution`")
        return module.solution


def problem(number: int | str | os.PathLike[str]) -> Problem:
    """One of ours by its number, or anyone's by the path of its file."""
    entry = find(number)
    if entry.is_own:
        module = importlib.import_module(f"narrowgauge.suite.problems.{entry.path.stem}")
    else:
        sources.allow_imports_beside(entry.path)
        module = sources.load(entry.path)
    for name in ("reference", "inputs"):
        if not callable(getattr(module, name, None)):
            raise ValueError(f"a problem must define the function `{name}`; {entry.path} does not")
    if not isinstance(rules := getattr(module, "RULES", Rules()), Rules):
        raise TypeError(f"RULES must be a narrowgauge.suite.Rules; got {type(rules).__name__}")
    return Problem(entry.number, entry.name, module)


def find(number: int | str | os.PathLike[str]) -> Entry:
    files, text = own_files(), str(number)
    path = files.get(int(text)) if re.fullmatch("[0-9]{1,9}", text) else Path(text)
    if path is None or not os.path.isfile(path):
        known = ", ".join(map(str, files))
        raise ValueError(f"a problem must be one of {known}, or the path of a problem's file; got {text!r}")
    if not (match := _FILE_NAME.fullmatch(path.name)):
        raise ValueError(f"a problem's file must be named NUMBER_name.py; got {path.name!r}")
    return Entry(int(match[1]), match[2], path.parent.resolve() / path.name)


def own_files() -> dict[int, Path]:
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in _OWN_FOLDER.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
