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

FAMILIES = {
    "Collectives": range(1, 9),
    "Tensor parallelism": (*range(11, 19), 45, 46, 48),
    "Narrow formats": (19, 20, 44, 52, 53),
    "Data-parallel steps": (9, 21, 22, 40, 41, 42, 43, 47, 63, 86),
    "Expert parallelism": (24, *range(26, 33), 49, 50, 51),
    "Ulysses": (*range(33, 40), 77),
    "Ring attention": range(54, 58),
    "Linear attention and long convolutions": (71, 72, 74, 75),
    "Losses and heads": (23, 25, 58, 73, 80, 82, 83, 84),
    "Sharded tables and graphs": (10, *range(64, 69), 70),
    "Ranking and sorting": (69, 79, 81, 85),
    "Convolutions, FFTs and graphics": (*range(59, 63), 76, 78, 87),
}
OTHERS = "Others"


class Entry(NamedTuple):
    """What is known of a problem without running its file."""

    number: int
    name: str
    path: Path

    @property
    def is_own(self) -> bool:
        return self.path.parent == _OWN_FOLDER

    @property
    def family(self) -> str:
        return next((name for name, each in FAMILIES.items() if self.is_own and self.number in each), OTHERS)


@dataclass(frozen=True)
class Problem:
    """A problem's file, loaded: its `statement`, `reference`, `inputs` and `rules`."""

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
        known = f"a number from {min(files)} to {max(files)}"
        raise ValueError(f"a problem must be {known}, or the path of a problem's file; got {text!r}")
    if not (match := _FILE_NAME.fullmatch(path.name)):
        raise ValueError(f"a problem's file must be named NUMBER_name.py; got {path.name!r}")
    return Entry(int(match[1]), match[2], path.parent.resolve() / path.name)


def own_files() -> dict[int, Path]:
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in _OWN_FOLDER.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
