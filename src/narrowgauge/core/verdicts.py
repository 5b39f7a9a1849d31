"""Remembering what an operation's checks concluded, for plain eager calls on a GPU."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from narrowgauge.core import backend, replay
from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.tracing import PLAIN, is_observed

T = TypeVar("T")
_MAX_SHAPES, _MAX_FOR_A_SHAPE = 512, 16


class Verdicts(Generic[T]):
    """For a function of a tuple of tensors and of options. It may depend on all but the tensors' values."""

    def __init__(self, check: Callable[..., T]) -> None:
        self._check = check
        self._by_shape: dict[torch.Size, list[tuple[Any, tuple[Any, ...], T]]] = {}

    def __call__(self, tensors: tuple[Tensor, ...], *options: Any) -> T:
        first = tensors[0]
        if (
            torch.compiler.is_compiling()
            or type(first) not in PLAIN
            or first.is_nested
            or not replay.can_launch_on(first)
        ):
            return self._check(tensors, *options)
        facts = (
            len(tensors),
            options,
            backend.forced_backend.value,
            torch.is_grad_enabled(),
            torch.get_autocast_dtype("cuda"),
            eager.has_function_mode(),
            # The guards overlook some modes, such as selective checkpointing's.
            eager.count_dispatch_modes(),
        )
        for guards, known, verdict in self._by_shape.get(first.shape, ()):
            if known == facts and guards.check(*tensors):
                return verdict
        verdict = self._check(tensors, *options)
        if not is_observed(*tensors):
            if len(self._by_shape) >= _MAX_SHAPES:
                self._by_shape.clear()
            guards = eager.guard_layouts(tensors)
            others = self._by_shape.get(first.shape, [])[: _MAX_FOR_A_SHAPE - 1]
            self._by_shape[first.shape] = [(guards, facts, verdict), *others]
        return verdict
