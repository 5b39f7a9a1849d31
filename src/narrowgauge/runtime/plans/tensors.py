"""Stand-ins for tensors in a trace: a layout in symbols, and no memory.

Views only do arithmetic. The few operations that write become steps of the plan. Any other is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowgauge.runtime.context import this_thread
from narrowgauge.runtime.plans.symbols import Refused, Symbol, value_of

ALIGNMENT = 16  # the most that a launch depends on
Sizes = Sequence[int | Symbol]


class Shape(tuple):
    """A torch.Size of symbols."""

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if type(index) is slice else found

    def numel(self) -> Any:
        return math.prod(self)


@dataclass(eq=False)
class Buffer:
    """An argument or an allocation, which its views share."""

    name: str  # its variable in the plan
    address: Symbol
    storage_offset: int | Symbol
    is_new: bool
    whole: Any = None  # its first stand-in


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def _sizes(given: tuple[Any, ...]) -> list[Any]:
    return list(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)


def _written(name: str) -> Any:
    def method(self: "StandIn", *arguments: Any) -> "StandIn":
        this_thread.trace.operate(getattr(torch.Tensor, name), self, *arguments)
        return self

    return method


class _Empty(torch.Tensor):
    """A real tensor underneath, since torch's C++ trusts whatever passes for one."""

    # These hide torch's properties, so that an instance can have its own.
    shape = dtype = device = itemsize = ndim = requires_grad = None  # type: ignore[assignment]
    layout, is_nested, is_cpu, is_meta = torch.strided, False, False, False


_Base: Any = _Empty


class StandIn(_Base):
    def __new__(cls, *_: Any) -> "StandIn":
        return torch.Tensor.__new__(cls)

    def __init__(
        self,
        buffer: Buffer,
        like: torch.Tensor,
        dtype: torch.dtype,
        shape: Sizes,
        strides: Sizes,
        offset: int | Symbol,
    ) -> None:
        """`offset` is in bytes from the buffer's address."""
        self.buffer, self.strides, self.offset = buffer, tuple(strides), offset
        self.shape, self.ndim, self.dtype, self.itemsize = Shape(shape), len(shape), dtype, dtype.itemsize
        self.device, self.requires_grad = like.device, like.requires_grad and not buffer.is_new
        buffer.whole = self if buffer.whole is None else buffer.whole
        self.first_element = (buffer.storage_offset * buffer.whole.itemsize + offset) // self.itemsize

    def _view(
        self, shape: Sizes, strides: Sizes, elements: Any = 0, dtype: torch.dtype | None = None
    ) -> "StandIn":
        offset = self.offset + elements * self.itemsize
        return StandIn(self.buffer, self, dtype or self.dtype, shape, strides, offset)

    def dim(self) -> int:
        return self.ndim

    def element_size(self) -> int:
        return self.itemsize

    def numel(self) -> Any:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def __len__(self) -> int:
        return int(self.shape[0])

    def storage_offset(self) -> Any:
        return self.first_element

    def data_ptr(self) -> Any:
        address = self.buffer.address
        if address.multiple == 1 and address % ALIGNMENT == 0:
            address.multiple = ALIGNMENT
        return address + self.offset if self.numel() else 0

    def is_contiguous(self) -> bool:
        expected = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.numel() or all(stride == dense or size == 1 for size, stride, dense in expected)

    is_cuda = property(lambda self: self.device.type == "cuda")
    nbytes = property(lambda self: self.numel() * self.itemsize)
    mT = property(lambda self: self.transpose(-2, -1))
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))

    def as_strided(self, shape: Sizes, strides: Sizes) -> "StandIn":
        return self._view(shape, strides)

    def detach(self) -> "StandIn":
        return self._view(self.shape, self.strides)

    def permute(self, *dims: Any) -> "StandIn":
        return self._view([self.shape[d] for d in _sizes(dims)], [self.strides[d] for d in _sizes(dims)])

    def transpose(self, first: int, second: int) -> "StandIn":
        dims = list(range(self.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(dims)

    def unsqueeze(self, dim: int) -> "StandIn":
        return self[(slice(None),) * (dim % (self.ndim + 1)) + (None,)]

    def narrow(self, dim: int, start: int | Symbol, length: int | Symbol) -> "StandIn":
        shape = list(self.shape)
        if start < 0 or length < 0 or start + length > shape[dim]:
            raise Refused("it narrows a tensor from the end, or past it")
        shape[dim] = length
        return self._view(shape, self.strides, start * self.strides[dim])

    def tensor_split(self, parts: int, dim: int = 0) -> tuple["StandIn", ...]:
        size, longer = self.shape[dim] // parts, int(self.shape[dim] % parts)
        return tuple(self.narrow(dim, i * size + min(i, longer), size + (i < longer)) for i in range(parts))

    def __getitem__(self, index: Any) -> "StandIn":
        items = list(index) if type(index) is tuple else [index]
        if not all(item is None or item is ... or type(item) in (int, Symbol, slice) for item in items):
            raise Refused("it indexes with a tensor or a list")
        spare = [slice(None)] * (self.ndim - sum(item is not None and item is not ... for item in items))
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = spare
        left, kept, elements = list(zip(self.shape, self.strides, strict=True)), [], 0
        for item in items:
            if item is None:
                kept.append((1, left[0][0] * left[0][1] if left else 1))
                continue
            size, stride = left.pop(0)
            if type(item) is slice:
                start = 0 if item.start is None else _clamp(item.start, size)
                length = (size if item.stop is None else _clamp(item.stop, size)) - start
                step = item.step or 1
                kept.append(((max(length, 0) + step - 1) // step, stride * step))
            elif not 0 <= (start := item + size if item < 0 else item) < size:
                raise Refused("an index is out of range")
            elements += start * stride
        return self._view([size for size, _ in kept], [stride for _, stride in kept], elements)

    def __setitem__(self, index: Any, value: Any) -> None:
        this_thread.trace.operate(torch.Tensor.__setitem__, self[index], ..., value)

    def view(self, *shape: Any) -> "StandIn":
        if not isinstance(dtype := shape[0], torch.dtype):
            if (viewed := self._reshaped(_sizes(shape))) is None:
                raise Refused("a view does not fit the strides")
            return viewed
        if dtype.itemsize == self.itemsize:
            viewed = self._view(self.shape, self.strides, dtype=dtype)
            viewed.shape = self.shape  # by which a plan knows that only the dtype changed
            return viewed
        counts = (self.shape[-1], self.storage_offset(), *self.strides[:-1])
        if self.strides[-1] != 1 or any(count * self.itemsize % dtype.itemsize for count in counts):
            raise Refused("a view does not fit the strides")
        last, _, *strides = (count * self.itemsize // dtype.itemsize for count in counts)
        return self._view((*self.shape[:-1], last), (*strides, 1), dtype=dtype)

    def reshape(self, *shape: Any) -> "StandIn":
        viewed = self._reshaped(_sizes(shape))
        return self.contiguous().view(*shape) if viewed is None else viewed

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "StandIn":
        start, end = start_dim % self.ndim, end_dim % self.ndim + 1
        shape = (*self.shape[:start], self.shape[start:end].numel(), *self.shape[end:])
        return self if end == start + 1 else self.reshape(shape)

    def unflatten(self, dim: int, sizes: Sizes) -> "StandIn":
        return self.view(*self.shape[:dim], *sizes, *self.shape[dim % self.ndim + 1 :])

    def _reshaped(self, shape: list[Any]) -> "StandIn | None":
        if -1 in shape:
            shape[shape.index(-1)] = self.numel() // math.prod(size for size in shape if size != -1)
        if math.prod(shape) != self.numel():
            raise Refused("a view has another number of elements")
        if self.is_contiguous():
            return self._view(shape, dense_strides(shape))
        # From the innermost, each new dimension takes its elements from a run of evenly spaced ones.
        left = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides, (run, stride) = [], left.pop()
        for size in reversed(shape):
            if run == 1 and size != 1:
                run, stride = left.pop()
            while run % size:
                if not left or left[-1][1] != run * stride:
                    return None
                run *= left.pop()[0]
            strides.append(stride)
            run, stride = run // size, stride * size
        return self._view(shape, strides[::-1])

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self.new_empty_strided(_sizes(shape), dense_strides(_sizes(shape)), dtype=dtype)

    def new_empty_strided(self, shape: Sizes, strides: Sizes, dtype: torch.dtype | None = None) -> "StandIn":
        return this_thread.trace.allocate(self, dtype or self.dtype, shape, strides)

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self.new_empty(*shape, dtype=dtype).zero_()

    def new_full(self, shape: Sizes, value: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self.new_empty(shape, dtype=dtype).fill_(value)

    def empty_like(
        self, dtype: torch.dtype | None = None, memory_format: torch.memory_format = torch.preserve_format
    ) -> "StandIn":
        if memory_format == torch.contiguous_format or self.is_contiguous():
            return self.new_empty(self.shape, dtype=dtype)
        order = sorted(range(self.ndim), key=lambda dim: -value_of(self.strides[dim]))
        if memory_format != torch.preserve_format or not self.permute(order).is_contiguous():
            raise Refused("it copies a tensor with gaps, and leaves the layout to torch")
        return self.new_empty_strided(self.shape, self.strides, dtype)

    def clone(self, memory_format: torch.memory_format = torch.preserve_format) -> "StandIn":
        return self.empty_like(None, memory_format).copy_(self)

    def contiguous(self) -> "StandIn":
        return self if self.is_contiguous() else self.clone(torch.contiguous_format)

    def to(self, dtype: torch.dtype, memory_format: torch.memory_format = torch.preserve_format) -> "StandIn":
        if dtype == self.dtype and memory_format != torch.preserve_format:
            raise Refused("it leaves it to torch whether to copy")
        return self if dtype == self.dtype else self.empty_like(dtype, memory_format).copy_(self)

    def float(self) -> "StandIn":
        return self.to(torch.float32)

    def index_select(self, dim: int, index: "StandIn") -> "StandIn":
        out = self.new_empty(
            [index.numel() if at == dim % self.ndim else n for at, n in enumerate(self.shape)]
        )
        this_thread.trace.operate(lambda x, i, out: torch.index_select(x, dim, i, out=out), self, index, out)
        return out

    def __matmul__(self, other: "StandIn") -> "StandIn":
        if (
            self.ndim < 2
            or self.shape[:-2] != other.shape[:-2]
            or torch.is_autocast_enabled(self.device.type)
        ):
            raise Refused("a matmul broadcasts, or is under autocast")
        out = self.new_empty(*self.shape[:-1], other.shape[-1])
        this_thread.trace.operate(lambda a, b, out: torch.matmul(a, b, out=out), self, other, out)
        return out

    zero_, fill_, copy_, mul_, add_ = map(_written, ("zero_", "fill_", "copy_", "mul_", "add_"))


def is_temporary(x: object) -> bool:
    """Whether x stands for memory that the traced call allocates."""
    return type(x) is StandIn and x.buffer.is_new


def _clamp(index: Any, size: Any) -> Any:
    return max(index + size, 0) if index < 0 else min(index, size)
