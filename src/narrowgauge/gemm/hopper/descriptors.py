"""TMA descriptors. All are made on the host, so Triton's scratch allocator is never needed or touched."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgauge.core.formats import round_up

ALIGNMENT = 16
_ANY = 0x7FFF0000  # the size of a dimension that only moves the address
_LAYOUTS = {size: gl.NVMMASharedLayout(128, element_bitwidth=8 * size, rank=4) for size in (1, 2, 4)}
_NARROW_LAYOUTS = {
    width: gl.NVMMASharedLayout(2 * width, element_bitwidth=16, rank=4) for width in (16, 32, 64)
}


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Callers pass addressable tensors. Checking again would take longer than the launch."""


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether TMA can read or write the tensor where it lies."""
    *outer, inner = tensor.stride()
    multiple = ALIGNMENT // tensor.element_size()
    aligned = all(stride > 0 and stride % multiple == 0 for stride in outer)
    return inner == 1 and aligned and tensor.data_ptr() % ALIGNMENT == 0


def empty_addressable(like: torch.Tensor) -> torch.Tensor:
    *outer, inner = like.shape
    return like.new_empty((*outer, round_up(inner, ALIGNMENT)))[..., :inner]


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_addressable(tensor) else empty_addressable(tensor).copy_(tensor)


def tiled(tensor: torch.Tensor, rows: int, columns: int, matrices: int = 1) -> TensorDescriptor:
    """A descriptor with boxes over the last dimensions. Like a ragged one, it takes four coordinates."""
    shape, strides = [1, 1, *tensor.shape][-4:], [ALIGNMENT, ALIGNMENT, *tensor.stride()][-4:]
    return _Descriptor(tensor, shape, strides, [1, matrices, rows, columns], _LAYOUTS[tensor.element_size()])


def narrow(tensor: torch.Tensor, rows: int, matrices: int = 1) -> TensorDescriptor:
    """For a low-rank factor: the narrowest boxes that hold its rank, or else the widest."""
    width = 16 if tensor.shape[-1] <= 16 else 32 if tensor.shape[-1] <= 32 else 64
    whole = tiled(tensor, rows, width, matrices)
    return _Descriptor(tensor, whole.shape, whole.strides, whole.block_shape, _NARROW_LAYOUTS[width])


def ragged(base: torch.Tensor, width: int, row_stride: int, rows: int, columns: int) -> TensorDescriptor:
    """A descriptor whose boxes TMA clips to any row range that the kernel names, and to `width` columns."""
    # As create_ragged_descriptor's, whose indices the kernels use. That takes only plain sizes, and slowly.
    shape, strides = [_ANY, _ANY, 2**30, width], [2**34 - row_stride, row_stride, row_stride, 1]
    return _Descriptor(base, shape, strides, [1, 1, rows, columns], _LAYOUTS[base.element_size()])
