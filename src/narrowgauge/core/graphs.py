"""A chain of compiled kernels as a CUDA graph, which the driver launches in one call.

The nodes are added one by one. Capturing them would be shorter, but while any stream is being captured,
`torch.cuda.synchronize()` raises in every other thread.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from narrowgauge.runtime.compat.launcher import DriverCall, Unsupported, driver_call

_RELAXED_CAPTURE = 2


class _Node(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(c_char_p)),
        ("extra", c_void_p),
    )


class Graph:
    def __init__(self, launches: Sequence[tuple[Any, int, Sequence[Any]]]) -> None:
        """From each launch's compiled kernel, programs and arguments, with addresses in place of tensors."""
        graph, self._executable = c_void_p(), c_void_p()
        with _beside_captures():
            _call("cuGraphCreate", byref(graph), 0)
            try:
                last = None
                for kernel, programs, arguments in launches:
                    last = _add_node(graph, last, programs, driver_call(kernel, arguments))
                _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(0))
            finally:
                _call("cuGraphDestroy", graph)
        self._launch = _driver().cuGraphLaunch
        weakref.finalize(self, _destroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        if error := self._launch(self._executable, c_void_p(stream)):
            name = c_char_p(b"unknown")
            _driver().cuGetErrorString(error, byref(name))
            raise RuntimeError(f"CUDA error: {(name.value or b'').decode()} (code {error})")


def _add_node(graph: c_void_p, after: c_void_p | None, programs: int, call: DriverCall) -> c_void_p:
    # Triton may one day pass its parameters in another way, and the driver would take ours on trust.
    if list(map(len, call.parameters)) != _parameter_sizes(call.function):
        raise Unsupported("a kernel takes other parameters than its signature suggests")
    parameters = (c_char_p * len(call.parameters))(*call.parameters)
    node = _Node(call.function, (programs, 1, 1), (call.threads, 1, 1), call.shared_bytes, parameters)
    added = c_void_p()
    dependencies = (None, c_size_t(0)) if after is None else (byref(after), c_size_t(1))
    _call("cuGraphAddKernelNode", byref(added), graph, *dependencies, byref(node))
    return added


@functools.cache
def _parameter_sizes(function: int) -> list[int]:
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    with contextlib.suppress(Unsupported):
        while True:
            _call("cuFuncGetParamInfo", c_void_p(function), c_size_t(len(sizes)), byref(offset), byref(size))
            sizes.append(size.value)
    return sizes


def _destroy(executable: c_void_p) -> None:
    """The driver lets a launch that is under way finish."""
    with contextlib.suppress(Unsupported), _beside_captures():
        _call("cuGraphExecDestroy", executable)


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Otherwise these calls could spoil a capture that another thread has begun."""
    mode = c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def _call(name: str, *arguments: Any) -> None:
    if not hasattr(_driver(), name):
        raise Unsupported(f"the driver has no {name}")
    if error := getattr(_driver(), name)(*arguments):
        raise Unsupported(f"{name} returned {error}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
