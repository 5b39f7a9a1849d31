"""Launch plans: repeating a function's allocations and launches without the Python that worked them out."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def planned(function: F) -> F:
    """For a function of positional arguments: tensors, sizes, constants, and lists and tuples of them."""
    return function


def refuse(reason: str) -> None:
    """The call that is being traced, if any, gets no plan."""
