"""Finding the `Activation` that equals a module's own gate, by trying the gate out.

The gate runs on a stand-in, rebuilt from a snapshot of the attributes that its code names. So the snapshot
is all that the match depends on: it is the cache's key, and torch.compile guards on what it reads.
"""

import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import PreTrainedConfig

from narrowgauge.core.formats import ceil_div
from narrowgauge.moe import Activation
from narrowgauge.moe.activations import FUNCTIONS
from narrowgauge.runtime.compat.modules import class_of

# A snapshot is a scalar, a function, or a tuple that starts with its kind. Dynamo takes those for constants.
_OPAQUE = ("opaque",)
# The probe has a band of Gaussian rows at each scale, so it reaches any clamp and any curve near zero.
_SCALES = [2.0**power for power in (*range(-4, 8), *range(8, 25, 2))]
_BAND_ELEMENTS = 1024
# Well over the rounding of a gate in float32, and far under what parts GELU from its tanh approximation.
_TOLERANCE = 5e-6


def recognize(experts: nn.Module, *, gated: bool, width: int) -> Activation | None:
    """None unless one gives the values and gradients of `apply_gate` on `width` pre-activations."""
    cls = class_of(experts)
    if "_apply_gate" in experts.__dict__:
        return None
    entry = getattr(cls, "_apply_gate", _glu) if gated else _ungated
    return _match(_snapshot_members(experts, cls, entry, names_in(cls, entry)), gated, int(width))


def apply_gate(experts: Any, preactivations: Tensor, *, gated: bool) -> Tensor:
    if gated and hasattr(experts, "_apply_gate"):
        return experts._apply_gate(preactivations)
    return (_glu if gated else _ungated)(experts, preactivations)


def _glu(experts: Any, preactivations: Tensor) -> Tensor:
    gate, up = preactivations.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


def _ungated(experts: Any, preactivations: Tensor) -> Tensor:
    return experts.act_fn(preactivations)


@torch.compiler.assume_constant_result
def names_in(cls: type, method: Callable[..., Any]) -> tuple[str, ...]:
    """The attributes that a method may read, itself or through the class's other methods."""
    return _names_in(cls, method)


@functools.lru_cache(1024)
def _names_in(cls: type, method: Callable[..., Any]) -> tuple[str, ...]:
    names: list[str] = []
    codes = _code_of(method)
    for code in codes:  # It grows, by the methods that they name.
        codes += [each for each in code.co_consts if inspect.iscode(each)]
        strings = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
        for name in (*code.co_names, *strings):
            if name not in names:
                names.append(name)
                bases = [base for base in cls.__mro__ if base is not nn.Module]
                codes += [code for base in bases for code in _code_of(vars(base).get(name))]
    return tuple(names)


def _code_of(member: Any) -> list[types.CodeType]:
    member = getattr(member, "__func__", member)
    return [inspect.unwrap(member).__code__] if inspect.isfunction(member) else []


@torch.compiler.assume_constant_result
def _without_methods(cls: type, names: tuple[str, ...]) -> tuple[str, ...]:
    return _attribute_names(cls, names)


@functools.lru_cache(1024)
def _attribute_names(cls: type, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if not inspect.isroutine(getattr(cls, name, None)))


def _snapshot_members(owner: Any, cls: type, entry: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    present = [name for name in _without_methods(cls, names) if hasattr(owner, name)]
    return ("object", cls, entry, tuple([(name, _snapshot(getattr(owner, name), names)) for name in present]))


def _snapshot(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, bool | int | float):
        # Dynamo makes a number symbolic once it has seen two values.
        return guard_scalar(value)
    if value is None or isinstance(value, str | torch.dtype | types.FunctionType | types.BuiltinFunctionType):
        return value
    if isinstance(value, nn.Module):
        cls = type(value)
        is_patched = "forward" in value.__dict__
        return (
            _OPAQUE if is_patched else _snapshot_members(value, cls, cls.forward, names_in(cls, cls.forward))
        )
    if isinstance(value, PreTrainedConfig):
        return _snapshot_members(value, type(value), None, names)
    if isinstance(value, tuple | list):
        return ("sequence", tuple([_snapshot(each, names) for each in value]))
    if isinstance(value, functools.partial) and not value.args:
        keywords = tuple([(name, _snapshot(each, names)) for name, each in value.keywords.items()])
        return ("partial", _snapshot(value.func, names), keywords)
    return _OPAQUE


def _rebuild(snapshot: Any, numbers: list[float]) -> Any:
    """Also gathers the numbers that it meets, in attributes and in code."""
    match snapshot:
        case ("object", cls, entry, members):
            stand_in: Any = object.__new__(cls) if entry else types.SimpleNamespace()
            if entry:
                nn.Module.__init__(stand_in)
                _rebuild(entry, numbers)
            vars(stand_in).update({name: _rebuild(each, numbers) for name, each in members})
            return stand_in
        case ("sequence", items):
            return [_rebuild(each, numbers) for each in items]
        case ("partial", function, keywords):
            keywords = {name: _rebuild(each, numbers) for name, each in keywords}
            return functools.partial(_rebuild(function, numbers), **keywords)
        case ("opaque",):
            raise LookupError("it reads a tensor, or something else that may change unseen")
        case types.FunctionType():
            # `super()` needs the one free variable.
            if set(snapshot.__code__.co_freevars) - {"__class__"}:
                raise LookupError("a closure may change unseen")
            numbers += [each for each in snapshot.__code__.co_consts if type(each) in (int, float)]
        case int() | float():
            numbers.append(snapshot)
    return snapshot


@torch.compiler.assume_constant_result
def _match(snapshot: tuple[Any, ...], gated: bool, width: int) -> Activation | None:
    return _cached_match(snapshot, gated, width)


@functools.lru_cache(1024)
def _cached_match(snapshot: tuple[Any, ...], gated: bool, width: int) -> Activation | None:
    # A new thread is free of the caller's autocast, grad mode, default device, and checkpointing's hooks.
    with ThreadPoolExecutor(1) as thread, torch.random.fork_rng(devices=[]):
        return thread.submit(_search, snapshot, gated, width).result()


def _search(snapshot: tuple[Any, ...], gated: bool, width: int) -> Activation | None:
    # In float32, cancellation in a curve's tail is all that is left of a band whose other values are clamped.
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    rows, generator = ceil_div(_BAND_ELEMENTS, max(width, 1)), torch.Generator().manual_seed(0)
    scales = torch.tensor(_SCALES, **options).repeat_interleave(rows)[:, None]
    probe = (torch.randn(len(scales), width, generator=generator, **options) * scales).requires_grad_()
    numbers: list[float] = []
    try:
        _, _, entry, _ = snapshot
        values = entry(_rebuild(snapshot, numbers), probe * 1)
        incoming = torch.randn(values.shape, generator=generator, **options)
        (gradient,) = torch.autograd.grad(values, probe, incoming)
    except Exception:
        # The real gate then runs unfused, and raises for itself if it is at fault.
        return None
    for candidate in _candidates(numbers, gated) if width and not (gated and width % 2) else ():
        ours = candidate(probe)
        if _agree(ours, values) and _agree(torch.autograd.grad(ours, probe, incoming)[0], gradient):
            return candidate
    return None


def _candidates(numbers: list[float], gated: bool) -> Iterator[Activation]:
    """The plainest come first."""
    positive = sorted({float(number) for number in numbers if 0 < number < math.inf})
    offsets = dict.fromkeys([0.0, 1.0, *positive] if gated else [0.0])
    for limit, offset, function in itertools.product(
        [None, *positive] if gated else [None], offsets, FUNCTIONS
    ):
        for alpha in dict.fromkeys([1.0, *positive] if function == "silu" else [1.0]):
            for interleaved in (False, True) if gated else (False,):
                yield Activation(
                    function, gated=gated, interleaved=interleaved, limit=limit, alpha=alpha, up_offset=offset
                )


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """In each band by itself, or the largest would hide all others."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (each.detach().double().reshape(len(_SCALES), -1) for each in (ours, theirs))
    return bool(((ours - theirs).norm(dim=1) <= _TOLERANCE * (ours.norm(dim=1) + 1)).all())
