"""Repairs to Triton's interpreter, so that kernels need no branches of their own to run in it.

As shipped it misrounds casts to FP8, truncates casts to bfloat16, multiplies the raw bits of bfloat16
matrices, rounds an fma twice, gives a NaN product a sign where a GPU does not, gives a comparison its
operands' type and then refuses it as a mask, cannot use a run-time loop bound under numpy 2.4, and has no
clock.
"""

import functools
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from narrowgauge.runtime.compat.lookup import warn_once

# numpy has neither type, so the interpreter keeps their bits in unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_last_reader: object = None


@functools.cache
def _every_value(name: str) -> np.ndarray:
    dtype, bits = _NARROW[name]
    patterns = np.arange(256**bits.itemsize, dtype=f"u{bits.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy()


def _widen(handle: TensorHandle) -> np.ndarray:
    name = handle.dtype.scalar.name
    return _every_value(name).take(handle.data) if name in _NARROW else handle.data


def _narrow(values: Any, target: tl.dtype) -> np.ndarray:
    if target.name not in _NARROW:
        return values.astype(interpreter._get_np_dtype(target))
    dtype, bits = _NARROW[target.name]
    values = np.array(values, dtype=np.float32, order="C")
    if dtype.itemsize == 1:
        # As cvt.rn.satfinite does: saturate, and give NaN no sign.
        values = _unsigned_nan(values.clip(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return torch.from_numpy(values).to(dtype).view(bits).numpy()


def _unsigned_nan(values: Any) -> np.ndarray:
    is_nan = np.isnan(values)
    return np.where(is_nan, np.abs(values), values) if is_nan.any() else values


def _convert(self: Any, source: TensorHandle, target: tl.dtype, rounding: Any = None) -> TensorHandle:
    return TensorHandle(_narrow(_widen(source), target.scalar), target.scalar)


def _dot(self: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
    return TensorHandle(
        np.matmul(_widen(a), _widen(b), dtype=total.data.dtype) + total.data, total.dtype.scalar
    )


def _multiply(self: Any, a: TensorHandle, b: TensorHandle) -> TensorHandle:
    return TensorHandle(_unsigned_nan(a.data * b.data), a.dtype.scalar)


def _fuse(self: Any, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _giving_bools(compare: Any) -> Any:
    return lambda self, a, b: TensorHandle(compare(self, a, b).data, tl.int1)


def _clock() -> tl.tensor:
    """A line that reads it twice running is waiting for a peer, which may need this core."""
    global _last_reader
    caller = sys._getframe(1)
    previous, _last_reader = _last_reader, (caller.f_code, caller.f_lineno)
    if previous == _last_reader:
        time.sleep(0.005)
    return tl.tensor(TensorHandle(np.array([time.monotonic_ns()]), tl.int64), tl.int64)


def _take_shortcuts() -> None:
    try:
        from narrowgauge.runtime.compat.interpreter import shortcuts

        shortcuts.take()
    except (ImportError, AttributeError) as error:
        warn_once(f"triton.runtime.interpreter:{error.name}", "kernels are interpreted several times slower")


@functools.cache
def repair() -> None:
    cuda.globaltimer = _clock
    InterpreterBuilder.create_fmul = _multiply
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _convert
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = _fuse
    for name, compare in list(vars(InterpreterBuilder).items()):
        if name.startswith(("create_icmp", "create_fcmp")):
            setattr(InterpreterBuilder, name, _giving_bools(compare))

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index

    _take_shortcuts()
    execute = interpreter.GridExecutor.__call__

    def execute_quietly(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A GPU does not warn of NaN or overflow either.
        with np.errstate(all="ignore"), warnings.catch_warnings(category=RuntimeWarning, action="ignore"):
            return execute(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = execute_quietly
