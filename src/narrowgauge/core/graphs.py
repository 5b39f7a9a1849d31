"""A chain of compiled kernels as a CUDA graph, which the driver launches in one call.

The nodes are added one by one. Capturing them would be shorter, but while any stream is being captured,
`torch.cuda.synchronize()` raises in every other thread.
"""

import contextlib
import ctypes
import functools
import inspect
import struct
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from triton.backends.nvidia import driver as triton_driver

_INTEGERS = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q"}
_TENSOR_MAP_BYTES = 128
# Triton ends every kernel's parameters with two pointers to scratch memory, which ours never use.
_NO_SCRATCH = [bytes(8)] * 2
_RELAXED_CAPTURE = 2


class Unsupported(Exception):
    """This Triton or this driver cannot make the graph, so the kernels must be launched one by one."""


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
                    last = _add_node(graph, last, kernel, programs, _pack(kernel, arguments))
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


def _pack(kernel: Any, arguments: Sequence[Any]) -> list[bytes]:
    """The kernel's parameters, as Triton's launcher would pass them."""
    metadata = kernel.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas > 1:
        raise Unsupported(f"{kernel.name} needs scratch memory or clusters")
    descriptors = iter(metadata.tensordesc_meta or ())
    parameters = []
    for kind, value in zip(kernel.src.signature.values(), arguments, strict=True):
        if not isinstance(kind, str):
            raise Unsupported(f"{kernel.name} takes a tuple")
        if kind.startswith("*"):
            parameters.append(struct.pack("Q", value))
        elif kind.startswith("tensordesc"):
            parameters.append(_tensor_map(value, next(descriptors)))
            parameters += [struct.pack("i", size) for size in value.shape]
            parameters += [struct.pack("q", stride) for stride in value.strides]
        elif kind == "fp32":
            # Unlike struct, this turns a value that is too large into infinity.
            parameters.append(bytes(ctypes.c_float(value)))
        elif kind in _INTEGERS:
            parameters.append(struct.pack(_INTEGERS[kind], value))
        elif kind != "constexpr":
            raise Unsupported(f"{kernel.name} takes {kind}")
    return parameters + _NO_SCRATCH


def _tensor_map(descriptor: Any, metadata: Any) -> bytes:
    """Triton encodes it, into an object that is only a padded header and the map."""
    encode = triton_driver.make_tensordesc_arg
    # From Triton 3.8 there is a third parameter, which it does not use.
    holder = encode(descriptor, metadata, *[None] * (len(inspect.signature(encode).parameters) - 2))[0]
    if type(holder).__basicsize__ != 2 * _TENSOR_MAP_BYTES:
        raise Unsupported(f"Triton encoded a TMA descriptor as {type(holder).__name__}")
    return ctypes.string_at(id(holder) + _TENSOR_MAP_BYTES, _TENSOR_MAP_BYTES)


def _add_node(
    graph: c_void_p, after: c_void_p | None, kernel: Any, programs: int, values: list[bytes]
) -> c_void_p:
    # Triton may one day pass its parameters in another way, and the driver would take ours on trust.
    if list(map(len, values)) != _parameter_sizes(kernel.function):
        raise Unsupported(f"{kernel.name} takes other parameters than its signature suggests")
    block, parameters = (32 * kernel.metadata.num_warps, 1, 1), (c_char_p * len(values))(*values)
    node = _Node(kernel.function, (programs, 1, 1), block, kernel.metadata.shared, parameters)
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
