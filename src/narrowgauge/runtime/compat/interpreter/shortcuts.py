"""Shortcuts through Triton's interpreter, which change its speed and none of its results.

Most of its time goes to the compiler's front end, which checks, promotes and broadcasts the operands of every
operation. What that decides depends on types and constants only, so it runs once for each combination, and
the array operations that it asked for are replayed from then on.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_Tensor = tl.tensor
# With constant operands, these give constants.
_FOLDED = ("get_", "create_make_range", "create_splat", "create_broadcast", "create_int_cast")


def take() -> None:
    # The check costs several operations for each of a kernel's, and can only fail in debug mode.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
    _remember_types()
    _patch_language_once()
    interpreter._patch_attr = lambda owner, name, builtin, *_: setattr(owner, name, _replaying(builtin))
    _semantic.to_tensor = _to_tensor
    interpreter.ScanOps.generic_scan = _scan
    InterpreterBuilder.create_broadcast = _broadcast
    InterpreterBuilder.create_splat = _splat
    InterpreterBuilder.create_addptr = _add_to_pointer
    InterpreterBuilder.create_masked_load = _load
    InterpreterBuilder.create_masked_store = _store


def _remember_types() -> None:
    numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def remember_numpy_type(kind: tl.dtype) -> Any:
        if kind.scalar.name not in numpy_types:
            numpy_types[kind.scalar.name] = numpy_type(kind)
        return numpy_types[kind.scalar.name]

    interpreter._get_np_dtype = remember_numpy_type

    def remembering(cls: Any, key: Callable[..., Any]) -> Callable[..., Any]:
        """Objects with the same key start with the same fields."""
        initialize, fields = cls.__init__, {}

        def initialize_once(self: Any, *arguments: Any) -> None:
            if (known := key(*arguments)) not in fields:
                initialize(self, *arguments)
                fields[known] = dict(vars(self))
            vars(self).update(fields[known])

        return initialize_once

    tl.block_type.__init__ = remembering(tl.block_type, lambda kind, shape: (kind.name, *map(int, shape)))
    describe = remembering(_Tensor, lambda _, kind: kind.name)

    def make_tensor(self: Any, handle: TensorHandle, type: Any) -> None:
        describe(self, None, type)
        self.handle = handle

    _Tensor.__init__ = make_tensor


def _patch_language_once() -> None:
    """It would patch the language anew for every launch, and for every call of a jit function."""
    patch, nothing = interpreter._patch_lang, interpreter._LangPatchScope()

    @functools.cache
    def patch_for_good() -> Any:
        patch(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        return nothing

    interpreter._patch_lang = lambda _: patch_for_good()


def _to_tensor(value: Any, check_type: bool = True) -> tl.tensor:
    return value if type(value) is _Tensor else TritonSemantic.to_tensor(_semantic, value, check_type)


class _Irregular(Exception):
    """A call that cannot be replayed."""


def _describe(value: Any) -> Any:
    """All that the front end can learn from an argument that holds no tensor."""
    if value is None or type(value) in (int, str):
        return value
    if isinstance(value, bool | float | tl.PropagateNan):
        return (repr(value),)
    if isinstance(value, tl.constexpr):
        return tl.constexpr, _describe(value.value)
    if isinstance(value, tl.dtype):
        return tl.dtype, value.name
    if isinstance(value, slice):
        return slice, _describe(value.start), _describe(value.stop), _describe(value.step)
    if isinstance(value, tuple | list | tl.tuple):
        return type(value), *map(_describe, value)
    raise _Irregular


def _replaying(builtin: Callable[..., Any]) -> Callable[..., Any]:
    replays: dict[tuple[Any, ...], Any] = {}

    def call(*arguments: Any, _semantic: Any = None, **options: Any) -> Any:
        return builtin(*arguments, **options, _semantic=interpreter.interpreter_semantic)

    def replay_or_record(*arguments: Any, **options: Any) -> Any:
        if _semantic.builder is not _builder:
            return call(*arguments, **options)
        options.pop("_semantic", None)
        key: Any = [*options]
        handles = []
        try:
            for value in (*arguments, *options.values()) if options else arguments:
                if type(value) is _Tensor:
                    key.append((_Tensor, value.type.name))
                    handles.append(value.handle)
                else:
                    key.append(value if type(value) is int else _describe(value))
        except _Irregular:
            replay = None
        else:
            replay = replays.get(key := (len(options), *key), _Recording)
        if replay is None:
            return call(*arguments, **options)
        if replay is not _Recording:
            return replay(handles)
        result, replays[key] = _Recording().run(call, arguments, options)
        return result

    # Gluon wraps some of these when it is imported.
    replay_or_record.__signature__ = inspect.signature(builtin)  # type: ignore[attr-defined]
    return replay_or_record


class _Recording:
    """Stands in for the builder during one call."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._steps: list[tuple[str, list[Any], list[tuple[int, int]]]] = []
        self._is_regular = True

    def run(self, call: Callable[..., Any], arguments: Any, options: Any) -> tuple[Any, Any]:
        """Returns the call's result, and a function of its tensors' handles that repeats it, or None."""
        arguments = [self._admit(value) for value in arguments]
        options = {name: self._admit(value) for name, value in options.items()}
        # The front end asks `if other` to mean "is there one", which must not look at the data.
        truth, _Tensor.__bool__, _semantic.builder = _Tensor.__bool__, lambda _: True, self
        try:
            result = call(*arguments, **options)
        finally:
            _Tensor.__bool__, _semantic.builder = truth, _builder
        if not self._is_regular or type(result) is not _Tensor:
            return result, None
        steps, last = self._steps, self._place(result.handle)
        fields = vars(result) | {"handle": result.handle if last is None else None}

        def replay(values: Any) -> tl.tensor:
            for name, operands, places in steps:
                operands = operands.copy()
                for position, place in places:
                    operands[position] = values[place]
                values.append(getattr(_builder, name)(*operands))
            tensor = object.__new__(_Tensor)
            tensor.__dict__ = fields.copy()
            if last is not None:
                tensor.handle = values[last]
            return tensor

        return result, replay

    def _admit(self, value: Any) -> Any:
        if type(value) is not _Tensor:
            return value
        # A handle of its own, since the same tensor may be passed twice.
        self._values.append(TensorHandle(value.handle.data, value.handle.dtype))
        return _Tensor(self._values[-1], value.type)

    def _place(self, operand: Any) -> int | None:
        if not isinstance(operand, TensorHandle):
            return None
        return next((place for place, value in enumerate(self._values) if value is operand), None)

    def __getattr__(self, name: str) -> Any:
        method = getattr(_builder, name)
        if not callable(method):
            return method

        def record(*operands: Any) -> Any:
            result = method(*operands)
            places = [
                (i, place) for i, each in enumerate(operands) if (place := self._place(each)) is not None
            ]
            if places or not name.startswith(_FOLDED):
                nested = [each for operand in operands if isinstance(operand, list) for each in operand]
                self._is_regular &= result is None or isinstance(result, TensorHandle)
                self._is_regular &= not any(isinstance(each, TensorHandle) for each in nested)
                constants = [None if self._place(each) is not None else each for each in operands]
                self._steps.append((name, constants, places))
                self._values.append(result)
            return result

        return record


def _stretched(data: np.ndarray, shape: Any) -> np.ndarray:
    """`np.broadcast_to`, in a fraction of its time."""
    if not data.flags.c_contiguous or data.ndim != len(shape):
        return np.broadcast_to(data, shape)
    strides = [stride if size > 1 else 0 for size, stride in zip(data.shape, data.strides, strict=True)]
    return np.ndarray(shape, data.dtype, data, 0, strides)


def _broadcast(self: Any, source: TensorHandle, shape: Any) -> TensorHandle:
    return TensorHandle(_stretched(source.data, [int(size) for size in shape]), source.dtype.scalar)


def _splat(self: Any, kind: tl.dtype, source: TensorHandle) -> TensorHandle:
    data, shape = source.data.astype(interpreter._get_np_dtype(source.dtype)), kind.shape.values
    return TensorHandle(np.ndarray(shape, data.dtype, data, 0, [0] * len(shape)), source.dtype.scalar)


def _add_to_pointer(self: Any, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
    width = max(1, pointer.get_element_ty().primitive_bitwidth // 8)
    addresses = np.multiply(offset.data, width, dtype=np.uint64, casting="unsafe")
    return TensorHandle(pointer.data + addresses, pointer.dtype)


def _scan(self: Any, operands: Any) -> list[tl.tensor]:
    """Whole tensors at a time, in doubling steps, where it would combine single elements."""
    totals, distance = [operand.handle.data for operand in operands], 1

    def tensors(arrays: Any) -> list[tl.tensor]:
        return [self.to_tensor(array, like.dtype) for array, like in zip(arrays, operands, strict=True)]

    while distance < totals[0].shape[self.axis]:
        earlier = [np.roll(total, distance, self.axis) for total in totals]
        combined = self.combine_fn.fn(*tensors(earlier), *tensors(totals))
        combined = combined if isinstance(combined, tuple) else (combined,)
        is_done = np.indices(totals[0].shape)[self.axis] < distance
        totals = [np.where(is_done, old, new.handle.data) for old, new in zip(totals, combined, strict=True)]
        distance *= 2
    return tensors(totals)


_load_each, _store_each = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
# Below this many elements, its own loop is the quicker.
_FEW = 512


@functools.cache
def _memory(width: int) -> np.ndarray:
    """The address space from `width` on, as integers of that many bytes."""
    layout = {"data": (width, False), "shape": (2**57 // width,), "typestr": f"u{width}", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))


def _indices(addresses: np.ndarray, width: int) -> np.ndarray:
    if np.bitwise_or.reduce(addresses, axis=None) % width:
        raise ValueError(
            f"addresses must be multiples of their elements' {width} bytes; got a misaligned one"
        )
    indices = (addresses >> (width.bit_length() - 1)).view(np.int64)
    indices -= 1
    return indices


def _load(
    self: Any, pointers: TensorHandle, mask: TensorHandle, other: Any, *hints: Any, **named_hints: Any
) -> TensorHandle:
    if pointers.data.size < _FEW:
        return _load_each(self, pointers, mask, other, *hints, **named_hints)
    kind = pointers.get_element_ty()
    dtype = interpreter._get_np_dtype(kind)
    width, mask = dtype.itemsize, mask.data.astype(bool, copy=False)
    if mask.all():
        return TensorHandle(_memory(width).take(_indices(pointers.data, width)).view(dtype), kind)
    values = np.zeros(mask.shape, dtype) if other is None else other.data.astype(dtype, order="C")
    values[mask] = _memory(width).take(_indices(pointers.data[mask], width)).view(dtype)
    return TensorHandle(values, kind)


def _store(self: Any, pointers: TensorHandle, values: Any, mask: TensorHandle, *hints: Any) -> None:
    if pointers.data.size < _FEW:
        return _store_each(self, pointers, values, mask, *hints)
    addresses, values, mask = pointers.data, values.data, mask.data.astype(bool, copy=False)
    if not mask.all():
        addresses, values = addresses[mask], values[mask]
    width = values.itemsize
    _memory(width)[_indices(addresses, width).ravel()] = values.ravel().view(f"u{width}")
