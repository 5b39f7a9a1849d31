"""Repairs to Triton's interpreter, so that kernels need no branches of their own to run in it.

As shipped it misrounds casts to FP8, truncates casts to bfloat16, multiplies the raw bits of bfloat16
matrices, rounds an fma twice, gives a NaN product a sign where a GPU does not, cannot use a run-time loop
bound under numpy 2.4, and has no clock.
"""

import functools
import time
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# numpy has neither type, so the interpreter keeps their bits in unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def _widen(handle):
    if handle.dtype.scalar.name not in _NARROW:
        return handle.data
    dtype, _ = _NARROW[handle.dtype.scalar.name]
    return torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy()


def _narrow(values, target):
    if target.name not in _NARROW:
        return values.astype(interpreter._get_np_dtype(target))
    dtype, bits = _NARROW[target.name]
    tensor = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.itemsize == 1:
        # As cvt.rn.satfinite does: saturate, and give NaN no sign.
        tensor = torch.where(
            tensor.isnan(), tensor.abs(), tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        )
    return tensor.to(dtype).view(bits).numpy()


def _convert(self, source, target, rounding=None):
    return TensorHandle(_narrow(_widen(source), target.scalar), target.scalar)


def _dot(self, a, b, total, *precision):
    return TensorHandle(
        np.matmul(_widen(a), _widen(b), dtype=total.data.dtype) + total.data, total.dtype.scalar
    )


def _multiply(self, a, b):
    product = a.data * b.data
    return TensorHandle(np.where(np.isnan(product), np.abs(product), product), a.dtype.scalar)


def _fuse(self, a, b, c):
    return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _clock():
    """Kernels read it while they wait for a peer, which may need this core."""
    time.sleep(0.008)
    return tl.tensor(TensorHandle(np.array([time.monotonic_ns()]), tl.int64), tl.int64)


@functools.cache
def repair():
    cuda.globaltimer = _clock
    InterpreterBuilder.create_fmul = _multiply
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _convert
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = _fuse

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index

    patched = _quicken()
    execute = interpreter.GridExecutor.__call__

    def execute_quietly(self, *args, **kwargs):
        patched.clear()
        # A GPU does not warn of NaN or overflow either.
        with np.errstate(all="ignore"), warnings.catch_warnings(category=RuntimeWarning, action="ignore"):
            return execute(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = execute_quietly


def _quicken():
    """Skip bookkeeping that takes most of its time. Returns a set to clear before each launch."""
    # The check costs several operations for each of a kernel's, and can only fail in debug mode.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None

    numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def remember_numpy_type(kind):
        if kind.scalar.name not in numpy_types:
            numpy_types[kind.scalar.name] = numpy_type(kind)
        return numpy_types[kind.scalar.name]

    interpreter._get_np_dtype = remember_numpy_type

    def remembering(cls, key):
        """Objects with the same key start with the same fields."""
        initialize, fields = cls.__init__, {}

        def initialize_once(self, *arguments):
            if (known := key(*arguments)) not in fields:
                initialize(self, *arguments)
                fields[known] = dict(vars(self))
            vars(self).update(fields[known])

        return initialize_once

    tl.block_type.__init__ = remembering(tl.block_type, lambda kind, shape: (kind.name, *map(int, shape)))
    describe = remembering(tl.tensor, lambda _, kind: kind.name)

    def make_tensor(self, handle, type):
        describe(self, None, type)
        self.handle = handle

    tl.tensor.__init__ = make_tensor

    # It patches the language anew for every call of a jit function.
    patch_language, patched = interpreter._patch_lang, set()
    has_core = functools.cache(lambda function: any(v is tl.core for v in function.__globals__.values()))

    def patch_language_once(function):
        if has_core(function) not in patched:
            patched.add(has_core(function))
            return patch_language(function)

    interpreter._patch_lang = patch_language_once
    return patched
