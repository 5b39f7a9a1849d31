"""TMA descriptors. All are made on the host, so Triton's scratch allocator is never needed or touched."""

import functools

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from narrowgauge.core.formats import round_up

_ALIGNMENT = 16


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether TMA can read or write the tensor where it lies."""
    *outer, inner = tensor.stride()
    aligned = all(stride > 0 and stride * tensor.element_size() % _ALIGNMENT == 0 for stride in outer)
    return inner == 1 and aligned and tensor.data_ptr() % _ALIGNMENT == 0


def empty_addressable(like: torch.Tensor) -> torch.Tensor:
    *outer, inner = like.shape
    return like.new_empty((*outer, round_up(inner, _ALIGNMENT)))[..., :inner]


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_addressable(tensor) else empty_addressable(tensor).copy_(tensor)


def tiled(tensor: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Boxes of the last two dimensions. Like a ragged descriptor, it takes four coordinates."""
    missing = 4 - tensor.dim()
    shape, strides = [*[1] * missing, *tensor.shape], [*[_ALIGNMENT] * missing, *tensor.stride()]
    return TensorDescriptor(tensor, shape, strides, [1, 1, rows, columns], _layout(tensor.element_size()))


def ragged(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Boxes that the hardware clips to any run of rows the kernel names."""
    plan = create_ragged_descriptor(matrix, [rows, columns])
    return TensorDescriptor(
        matrix, plan.shape, plan.strides, plan.block_shape, _layout(matrix.element_size())
    )


@functools.cache
def _layout(element_bytes: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * element_bytes, rank=4)
