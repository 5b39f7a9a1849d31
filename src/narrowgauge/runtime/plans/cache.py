"""Each planned function's plans: finding the one that serves a call, and deciding when to make another."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.compat.eager import count_dispatch_modes, has_function_mode
from narrowgauge.runtime.context import log
from narrowgauge.runtime.plans.source import MISS, write
from narrowgauge.runtime.plans.trace import Trace, leaves

F = TypeVar("F", bound=Callable[..., Any])

DEVICE_TYPE = "cuda"
_MAX_PLANS, _MAX_SEEN = 64, 1024
# Traces are paid for by the calls that plans serve, so a function whose plans are not reused stops tracing.
# In units of such calls: what a trace costs, the most that can be saved up, and what a miss earns.
_TRACE_COST, _MAX_CREDIT, _MISS_CREDIT = 32, 32 * _MAX_PLANS, 1 / 64


class Plan:
    """`replay` takes a call's arguments, and returns its result or MISS."""

    __slots__ = ("next", "refusal", "replay", "source")

    def __init__(self, replay: Callable[..., Any], source: str = "", refusal: str | None = None) -> None:
        self.replay, self.source, self.refusal = replay, source, refusal
        self.next = self  # the plan that the following call took, last time


def make_plan(function: Callable[..., Any], trace: Trace) -> Plan:
    """Nothing is allocated or launched. A refused plan has guards too, and then calls the function."""
    trace.run(function)
    source, name = write(trace, function), getattr(function, "__qualname__", function)
    exec(compile(source, f"<launch plan of {name}>", "exec"), trace.namespace)
    if trace.refusal is None:
        log.debug("made a plan of %d steps for %s", len(trace.steps), name)
    else:
        log.debug("refused a plan for %s: %s", name, trace.refusal)
    return Plan(trace.namespace.pop("replay"), source, trace.refusal)


class Cache:
    """Threads share it without a lock: a race can only lose a plan, or make one twice."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.plans: list[Plan] = []  # the most recently found first
        self.clear()

    def clear(self) -> None:
        forgotten, self.plans, self.last = self.plans, [], Plan(lambda arguments: MISS)
        # Without cycles, what they keep alive is freed now.
        for plan in forgotten:
            plan.next = self.last
        self.credit: float = _MAX_CREDIT
        self._seen: set[int] = set()

    def search(self, arguments: tuple[Any, ...], tried: Plan) -> Any:
        for plan in self.plans:
            if plan is not tried and (result := plan.replay(arguments)) is not MISS:
                self._promote(plan)
                self.credit += 1
                return result
        if (device := find_device(arguments)) is None or not self._is_worth_tracing(arguments):
            return self.function(*arguments)
        # The real call runs first. It raises the real errors, compiles the kernels and sets groups up.
        trace = Trace(arguments, device)
        result = self.function(*arguments)
        self._promote(make_plan(self.function, trace))
        return result

    def _promote(self, plan: Plan) -> None:
        plans = self.plans.copy()
        if plan in plans:
            plans.remove(plan)
        elif len(plans) >= _MAX_PLANS:
            plans.pop()
            for other in plans:
                other.next = other
        self.plans, self.last.next, self.last = [plan, *plans], plan, plan

    def _is_worth_tracing(self, arguments: tuple[Any, ...]) -> bool:
        """Only from a call's second occurrence, sizes aside."""
        self.credit = min(self.credit + _MISS_CREDIT, _MAX_CREDIT)
        try:
            key = hash(_signature(arguments))
        except TypeError:
            return False
        if key not in self._seen:
            self._seen = {key, *self._seen} if len(self._seen) < _MAX_SEEN else {key}
            return False
        if self.credit < _TRACE_COST:
            return False
        self.credit -= _TRACE_COST
        if self.credit < _TRACE_COST:
            log.debug("stopped tracing %s, whose plans are not reused", self.function)
        return True


caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def planned(function: F) -> F:
    """For a function of positional arguments: tensors, `torch.Size`s, constants, and sequences of them.

    It returns any such tree. What it does may depend on the constants, on all of the tensors but their
    values, on grad mode and autocast, and on what it reads through `assume`. It may be run again on
    stand-ins, so any other effect on the host must go through `opaque`.
    """
    caches.add(cache := Cache(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # A trace is a function mode, so inside one this is inlined.
        if is_compiling() or has_function_mode() or count_dispatch_modes():
            return function(*arguments)
        plan = cache.last.next
        if (result := plan.replay(arguments)) is MISS:
            return cache.search(arguments, plan)
        cache.last = plan
        cache.credit += 1
        return result

    return cast(F, call)


def forget() -> None:
    for cache in list(caches):
        cache.clear()


def find_device(arguments: tuple[Any, ...]) -> torch.device | None:
    """Where a plan of this call would run, if it can have one."""
    tensors = [x for x in leaves(arguments) if isinstance(x, Tensor)]
    if not tensors or os.environ.get("NARROWGAUGE_REPLAY") == "0":
        return None
    # Sizes that the host has read, such as an exchange's splits, come as CPU tensors.
    if tensors[0].device.type != DEVICE_TYPE or not all(map(_is_plain, tensors)):
        return None
    return None if torch.jit.is_tracing() or eager.is_under_transform(tensors) else tensors[0].device


def _is_plain(x: Tensor) -> bool:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return False
    return not (x.is_neg() or x.is_conj() or eager.is_lazily_zero(x) or eager.is_wrapped(x))


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim()
    if isinstance(value, tuple | list):
        return len(value) if type(value) is torch.Size else tuple(map(_signature, value))
    if any(isinstance(x, Tensor) for x in leaves(value)):
        raise TypeError("a constant holds a tensor")
    return value
