"""A trainable stack of weights that was cast before it reached the layer, as FSDP2 gathers it.

It has the shape and dtype of the weight, and takes its gradient, but holds only 128x128 blocks of FP8. Those
serve both fprop and dgrad, so the GEMMs read them like a frozen weight's.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, E4M3, ceil_div
from narrowgauge.core.quantized import Quantized
from narrowgauge.quant.frozen import NATIVE, Frozen
from narrowgauge.runtime.compat.subclasses import (
    is_conversion,
    is_mutating,
    is_reshape,
    no_torch_function,
    wrapper_tensor,
)

aten = torch.ops.aten


class Precast(Tensor):
    codes: Tensor  # (..., N, K) bytes, with this tensor's strides
    scale: Tensor

    __torch_function__ = no_torch_function

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Any:
        return wrapper_tensor(cls, codes.shape, dtype, codes.device, codes.stride())

    def __init__(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scale = codes, scale

    @staticmethod
    def count_bytes(shape: Sequence[int]) -> int:
        *stack, outputs, inputs = shape
        return math.prod(stack) * (outputs * inputs + 4 * ceil_div(outputs, BLOCK) * ceil_div(inputs, BLOCK))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Precast({NATIVE}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "Precast":
        return Precast(inner["codes"], inner["scale"], dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Precast):
            if is_mutating(op):
                raise RuntimeError(f"{op} cannot change a gathered FP8 weight; change the sharded parameter")
            if (kept := _keeping_blocks(op, *args, **kwargs)) is not None:
                return kept
        warnings.warn(
            f"{op} decodes experts that were gathered in FP8; only narrowgauge's GEMMs read them as they are",
            stacklevel=1,
        )
        return op(*map(_decode, args), **{name: _decode(value) for name, value in kwargs.items()})


def as_frozen(weight: Precast) -> Frozen:
    return Frozen(weight.codes, weight.scale, None, NATIVE, False, _AsMaster.apply(weight))


class _AsMaster(torch.autograd.Function):
    """`Frozen.master`: a plain tensor without memory, whose strides give the layout of the gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Precast) -> Tensor:
        _, outputs, inputs = weight.shape
        line = (1, outputs, 1) if weight.stride(2) == 1 else (1, 1, inputs)
        return weight.scale.new_empty(line, dtype=weight.dtype).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _keeping_blocks(op: Any, weight: Precast, *given: Any, **options: Any) -> Precast | None:
    """The result of a view, or of a change of dtype, if it has the same blocks."""
    codes, scale, dims = weight.codes, weight.scale, weight.dim()
    is_whole = op == aten.as_strided.default and [*given[:2]] == [[*codes.shape], [*codes.stride()]]
    if is_whole or op in (aten.detach.default, aten.alias.default):
        return Precast(codes.detach(), scale.detach(), weight.dtype)
    if is_conversion(op) and options.get("device", codes.device) == codes.device:
        dtype = options.get("dtype", weight.dtype)
        return Precast(codes.detach(), scale.detach(), dtype) if dtype.is_floating_point else None
    if op == aten.transpose.int and {dim % dims for dim in given} == {dims - 2, dims - 1}:
        return Precast(codes.mT, scale.mT, weight.dtype)
    if is_reshape(op):
        viewed = codes.view(*given)
        if viewed.shape == codes.shape:
            return Precast(viewed, scale.detach(), weight.dtype)
        # Matrices may be joined or cut between rows of blocks.
        if viewed.dim() > 1 and viewed.shape[-1] == codes.shape[-1]:
            rows = viewed.shape[-2]
            if rows == codes.shape[-2] or rows % BLOCK == codes.shape[-2] % BLOCK == 0:
                return Precast(viewed, scale.view(*viewed.shape[:-2], -1, scale.shape[-1]), weight.dtype)
    return None


def _decode(value: Any) -> Any:
    if isinstance(value, Precast):
        return Quantized(data=value.codes.view(E4M3), scale=value.scale, format=NATIVE).dequantize(
            value.dtype
        )
    return [*map(_decode, value)] if isinstance(value, list | tuple) else value
