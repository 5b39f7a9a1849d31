"""Triton's calling convention, from a compiled kernel down to the bytes that the driver is handed."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_char_p, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton

from narrowgauge.runtime.compat.lookup import MissingName, find, required, warn_once

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

_DRIVER, _SLOWER = "triton.backends.nvidia.driver", "each launch costs the host more time"
_NUMBERS = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f"}
_TensorMap = c_char * 128
_TENSOR_MAP, _TENSOR_MAP_BYTES = "128s", ctypes.sizeof(_TensorMap)
# A CUlaunchConfig: the grid's first axis, the rest of the grid and the block, the stream, and no attributes.
_CONFIG, _BLOCK = "<I28sQ16x", struct.Struct("<6I4x")
# Triton ends every kernel's parameters with two pointers to scratch memory, which ours never use.
_NO_SCRATCH = ["8x", "8x"]
_MAPS_KEPT = 256  # for each descriptor of a plan: a few for each layer of a model
_host_dtypes = required(f"{_DRIVER}:TMA_DTYPE_DEVICE_TO_HOST", cost=_SLOWER)


class Unsupported(Exception):
    """This Triton or this driver must be left to launch the kernel its own way."""


class Specializes(NamedTuple):
    """What Triton compiles into a kernel of one parameter's argument."""

    on_value: bool = True  # whether it is 1, and whether it or its address is a multiple of 16
    on_width: bool = True  # whether it fits 32 bits


class DriverCall(NamedTuple):
    """`send(pack(programs, block, stream, *parameters))` launches the kernel."""

    send: Callable[[bytes], None]
    pack: Callable[..., bytes]
    block: bytes
    # Numbers. For a TMA descriptor, a function that encodes it, and the numbers that this takes.
    parameters: list[Any]


def is_hooked() -> bool:
    """Profilers that hook Triton's launches need its own path."""
    return bool(getattr(triton.knobs.runtime.launch_enter_hook, "calls", None))


def read_specialization(kernel: triton.KernelInterface) -> list[Specializes] | None:
    """For each parameter. None in the interpreter, which compiles nothing."""
    try:
        return [Specializes(not each.do_not_specialize, not each.annotation_type) for each in kernel.params]
    except AttributeError as error:
        if isinstance(kernel, triton.JITFunction):
            warn_once(f"triton:JITFunction.{error.name}", _SLOWER)
        return None


def run_compiled(kernel: "CompiledKernel", programs: int, stream: int, arguments: Sequence[Any]) -> None:
    """Constants are among the arguments."""
    try:
        run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    except AttributeError as error:
        warn_once(f"triton.compiler:CompiledKernel.{error.name}", _SLOWER)
        kernel[programs, 1, 1](*arguments, stream=stream)
    else:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)


def driver_call(kernel: "CompiledKernel", arguments: Sequence[Any]) -> DriverCall:
    """What Triton's launcher would hand the driver. Sizes and addresses are passed on as they come."""
    try:
        metadata, function = kernel.metadata, kernel.function
        extras = (metadata.global_scratch_size, metadata.profile_scratch_size, metadata.num_ctas > 1)
        if any(extras) or metadata.launch_pdl or metadata.launch_cooperative_grid:
            raise Unsupported("it needs scratch memory or launch attributes")
        formats, parameters = _flatten(kernel, arguments)
        block = _BLOCK.pack(1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared)
    except MissingName as error:
        warn_once(error.path, error.cost)
        raise Unsupported(str(error)) from error
    except (AttributeError, KeyError) as error:
        warn_once(f"triton.compiler:CompiledKernel.{getattr(error, 'name', error.args[0])}", _SLOWER)
        raise Unsupported(str(error)) from error
    sizes = [*map(struct.calcsize, formats)]
    # Triton may one day pass its parameters in another way, and the driver would take ours on trust.
    if sizes != _parameter_sizes(function):
        raise Unsupported("the driver does not confirm its parameters")
    layout, starts = _CONFIG, []
    for code, size in zip(formats, sizes, strict=True):
        layout += f"{-struct.calcsize(layout) % min(size, 16)}x"
        starts.append(struct.calcsize(layout))
        layout += code
    packer = struct.Struct(layout)
    return DriverCall(_sender(function, _Frame(packer.size, starts)), packer.pack, block, parameters)


def _flatten(kernel: "CompiledKernel", arguments: Sequence[Any]) -> tuple[list[str], list[Any]]:
    descriptors = iter(kernel.metadata.tensordesc_meta or ())
    pairs: list[tuple[str, Any]] = []
    for kind, value in zip(kernel.src.signature.values(), arguments, strict=True):
        if kind in _NUMBERS:
            # Unlike struct, c_float turns a value that is too large into infinity.
            pairs.append((_NUMBERS[kind], ctypes.c_float(value).value if kind == "fp32" else value))
        elif isinstance(value, torch.Tensor):
            pairs.append(("Q", value.data_ptr()))
        elif isinstance(kind, str) and kind.startswith("tensordesc"):
            geometry = (value.base.data_ptr(), tuple(value.shape), tuple(value.strides))
            pairs.append((_TENSOR_MAP, (_encoder(value, next(descriptors, None)), geometry)))
            pairs += [("i", size) for size in value.shape] + [("q", stride) for stride in value.strides]
        elif kind != "constexpr":
            raise Unsupported(f"it takes {kind}")
    return [code for code, _ in pairs] + _NO_SCRATCH, [value for _, value in pairs]


def _encoder(descriptor: Any, metadata: Any) -> Callable[..., bytes]:
    """Triton encodes a descriptor into an object that is only a padded header and the map."""
    is_tiled = metadata is not None and not (metadata["fp4_padded"] or metadata.get("is_im2col"))
    holder = getattr(find(f"{_DRIVER}:PyCUtensorMap"), "__basicsize__", None)
    if not is_tiled or getattr(descriptor, "round_f32_to_tf32", False) or holder != 2 * _TENSOR_MAP_BYTES:
        raise Unsupported("it takes an unknown kind of TMA descriptor")
    utils = triton.runtime.driver.active.utils
    fill = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    swizzle, itemsize, box = metadata["swizzle"], metadata["elem_size"], metadata["block_size"]
    dtype, padding = _host_dtypes()[metadata["elem_type"]], int(descriptor.padding == "nan")

    @functools.lru_cache(maxsize=_MAPS_KEPT)
    def encode(address: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
        encoded = fill(address, swizzle, itemsize, dtype, box, shape, strides, padding)
        return _TensorMap.from_address(id(encoded) + _TENSOR_MAP_BYTES).raw

    return encode


class _Frame(threading.local):
    """A launch's bytes, and a pointer to each parameter. Other threads run while the driver reads them."""

    def __init__(self, size: int, starts: list[int]) -> None:
        buffer = (c_char * size)()
        self.parts = buffer, (c_void_p * len(starts))(*[ctypes.addressof(buffer) + at for at in starts])


def _sender(function: int, frame: _Frame) -> Callable[[bytes], None]:
    handle, launch = c_void_p(function), _driver().cuLaunchKernelEx

    def send(packed: bytes) -> None:
        buffer, pointers = frame.parts
        buffer.raw = packed
        if error := launch(buffer, handle, pointers, None):
            name = c_char_p(b"unknown")
            _driver().cuGetErrorString(error, byref(name))
            raise RuntimeError(f"CUDA error: {(name.value or b'').decode()} (code {error})")

    return send


def _parameter_sizes(function: int) -> list[int]:
    """Empty before CUDA 12.4, whose driver cannot say."""
    sizes: list[int] = []
    ask, offset, size = getattr(_driver(), "cuFuncGetParamInfo", None), c_size_t(), c_size_t()
    while ask and not ask(c_void_p(function), c_size_t(len(sizes)), byref(offset), byref(size)):
        sizes.append(size.value)
    return sizes


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
