"""Frozen weights: a `Quantized` stack as its bytes, and the operands that GEMMs need of it for a while."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.formats import BLOCK, E4M3, E8M0, FORMATS
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.micro_values import plain_scale_codes
from narrowgauge.core.operand import Operand, as_bf16, blockwise
from narrowgauge.core.quantized import Quantized, as_operand, has_row_scales, oriented_data, plain_scale

# The format that FP8 tensor cores take weights in.
NATIVE = "fp8_128x128"


class Storage(NamedTuple):
    """How to read a weight's tensors."""

    format: str | None = None  # None for an ordinary weight
    transposed: bool = False  # its blocks run along N


class Frozen(NamedTuple):
    """A stack of (N, K) matrices, with any strides. It has no gradient, unless it has a `master`."""

    data: Tensor  # bytes, with the cast dimension last
    scale: Tensor  # not swizzled; float32, or bytes
    decode_scale: Tensor | None
    format: str
    transposed: bool
    master: Tensor | None = None  # stands for what it was cast from, and takes the gradient. Never read

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        matrices, lines, size = self.data.shape
        return matrices, lines, size * FORMATS[self.format].element.per_byte

    @property
    def shape(self) -> tuple[int, int, int]:
        matrices, lines, length = self.stored_shape
        return (matrices, length, lines) if self.transposed else (matrices, lines, length)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def requires_grad(self) -> bool:
        return self.master is not None and self.master.requires_grad

    @property
    def mT(self) -> "Frozen":
        master = None if self.master is None else self.master.mT
        return Frozen(self.data, self.scale, self.decode_scale, self.format, not self.transposed, master)

    @property
    def splits_anywhere(self) -> bool:
        """Whether no scale spans two of the N outputs."""
        return not self.transposed and FORMATS[self.format].height == 1

    def halves(self) -> list["Frozen"]:
        pairs = zip(self.data.tensor_split(2, dim=1), self.scale.tensor_split(2, dim=1), strict=True)
        return [Frozen(data, scale, self.decode_scale, self.format, False) for data, scale in pairs]


def freeze(name: str, q: Quantized, dims: int = 3) -> Frozen:
    """Views, unless microscaled scales must be unswizzled. A matrix becomes a stack of one."""
    if q.data.dim() != dims or q.offs is not None:
        raise ValueError(
            f"{name} must have {dims} dimensions and no groups; "
            f"got shape {tuple(q.shape)}{'' if q.offs is None else ' with offs'}"
        )
    if has_row_scales(q):
        raise ValueError(
            f"{name} must have one second scale for each matrix; got one for each row, from per_row"
        )
    second = q.decode_scale
    if q.data.requires_grad or q.scale.requires_grad or (second is not None and second.requires_grad):
        raise ValueError(
            f"{name} is a Quantized, which is frozen, but one of its tensors requires a gradient. Detach it "
            "and train adapters with lora=, or train the weight itself as dequantize() returns it"
        )
    data, transposed = oriented_data(q).view(torch.uint8), q.dim == -2
    if FORMATS[q.format].is_micro:
        scale = plain_scale_codes(as_operand(q), q.dim, None) if q.swizzled else q.scale.view(torch.uint8)
    else:
        scale = plain_scale(q)
    if q.format == NATIVE and transposed:
        data, scale, transposed = data.mT, scale.mT, False
    if dims == 2:
        data, scale, second = data[None], scale[None], None if second is None else second[None]
    return Frozen(data, scale, second, q.format, transposed)


def folding_rule(format: str) -> str:
    """Where the stored scales are powers of two, so is the block's, and only an underflow changes a value."""
    return "mxfp8" if FORMATS[format].scale == E8M0 else "torchao"


def _row_major(weight: Frozen) -> Frozen:
    """Square blocks run both ways."""
    if weight.format != NATIVE or weight.data.stride(2) == 1:
        return weight
    return Frozen(weight.data.mT, weight.scale.mT, None, NATIVE, not weight.transposed)


def in_place(weight: Frozen, *, colwise: bool) -> Operand | None:
    """The operand, if the GEMMs can read it where it lies."""
    weight = _row_major(weight)
    data = weight.data
    if (
        weight.format != NATIVE
        or weight.transposed != colwise
        or data.shape[2] % BLOCK
        or data.stride(2) != 1
    ):
        return None
    if any(stride <= 0 or stride % 16 for stride in data.stride()[:2]) or data.data_ptr() % 16:
        return None
    k_blocks = data.view(E4M3).unflatten(2, (data.shape[2] // BLOCK, BLOCK))
    return blockwise(k_blocks.permute(2, 0, 1, 3), weight.scale.permute(2, 0, 1), BLOCK, swizzled=False)


def fold(weight: Frozen, target: Operand, blocks: RowBlocks, backend: str, *, colwise: bool) -> None:
    """Into 128x128 blocks of FP8, which keep their bytes if they are that already.

    `colwise` is with respect to the (N, K) matrices. Those of groups without rows may be left unwritten.
    """
    weight = _row_major(weight)
    implementation(__name__, backend).fold(weight, target, blocks, colwise != weight.transposed)


def round_and_fold(
    weight: Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    via: torch.dtype,
    routed: RowBlocks | None,
    backend: str,
) -> None:
    """What `fold` would give, both ways, if this stack were frozen in MXFP4. It is read once."""
    implementation(__name__, backend).round_and_fold(weight, rowwise, colwise, via, routed)


def decode(weight: Frozen, blocks: RowBlocks, backend: str) -> Operand:
    """fprop's operand in bfloat16, likewise. NVFP4's second scale stays apart, since it would round."""
    weight = _row_major(weight)
    out = weight.data.new_empty(weight.stored_shape, dtype=torch.bfloat16)
    implementation(__name__, backend).decode(weight, out, blocks)
    second = None if weight.decode_scale is None else weight.decode_scale.contiguous()
    return as_bf16(out, second, transposed=weight.transposed)
