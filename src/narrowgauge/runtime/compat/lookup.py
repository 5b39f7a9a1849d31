"""Finding a name that a release may lack, and saying what that costs.

A path is "module:attribute", with dots in either. A cost completes "so ...".
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any


class MissingNameWarning(UserWarning):
    """The installed torch or Triton lacks a private name, so something is slower or unavailable."""


class MissingName(RuntimeError):
    """The same, for what cannot be done another way."""

    def __init__(self, path: str, cost: str) -> None:
        super().__init__(path, cost)
        self.path, self.cost = path, cost

    def __str__(self) -> str:
        name = self.path.replace(":", ".")
        return f"the installed {name.partition('.')[0]} has no {name}, so {self.cost}"


# The cost of each name that has been declared, by the paths that it may have.
_declared: dict[tuple[str, ...], str] = {}


def find(*paths: str) -> Any:
    """The first of these that exists, or None."""
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    return None


def optional(*paths: str, instead: Callable[..., Any], cost: str) -> Callable[..., Any]:
    """A function, or else `instead`, which then warns when it is first called."""
    _declared[paths] = cost
    if (found := find(*paths)) is not None:
        return found

    def substitute(*arguments: Any, **keywords: Any) -> Any:
        warn_once(paths[0], cost)
        return instead(*arguments, **keywords)

    return substitute


def required(*paths: str, cost: str) -> Callable[[], Any]:
    """For what has no substitute, or is slow to import. The result returns it, or raises MissingName."""
    _declared[paths] = cost

    @functools.cache
    def get() -> Any:
        if (found := find(*paths)) is None:
            raise MissingName(paths[0], cost)
        return found

    return get


@functools.cache
def warn_once(path: str, cost: str) -> None:
    warnings.warn(str(MissingName(path, cost)), MissingNameWarning, stacklevel=1)


def missing_names() -> list[MissingName]:
    """Of the modules that have been imported."""
    return [MissingName(paths[0], cost) for paths, cost in list(_declared.items()) if find(*paths) is None]
