"""The quantized tensor that users hold."""

import dataclasses
import os
from collections.abc import Sequence

import torch

from narrowgauge.core import micro_values, operand, quantized_files
from narrowgauge.core.errors import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_dtype,
    check_shape,
    check_tensor,
)
from narrowgauge.core.formats import FORMATS, ceil_div, round_up


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """Narrow elements and the scales that decode them. `ng.quantize` makes one; so can you, from parts.

    Attributes:
        data: The elements, in the shape of the tensor that was cast. FP4 halves the cast dimension.
        scale: Decode scales, one for each block. With `dim=-2` they are the scales of the transpose.
        format: The format's name.
        dim: -1 or -2, the dimension that the blocks run along.
        swizzled: Whether `scale` is laid out for torch's scaled matmuls.
        offs: The ends of the groups of rows, in elements, if it was cast with groups.
        decode_scale: NVFP4's second, float32 scale: one for each matrix of a stack, or for each group. Or one
            for each row, shaped like unswizzled scales with one column.
    """

    data: torch.Tensor
    scale: torch.Tensor
    format: str
    dim: int = -1
    swizzled: bool = False
    offs: torch.Tensor | None = None
    decode_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        spec = FORMATS[self.format]
        check_tensor("data", self.data, [spec.element.dtype])
        check_tensor("scale", self.scale, [spec.scale])
        check_device("scale", self.scale, self.data.device)
        check_cast_dim(self.data, self.format, self.dim)
        check_whole_blocks(self.shape, self.format, self.dim)
        if self.offs is not None:
            check_shape("data, when offs is given,", self.data, M=None, K=None)
            check_tensor("offs", self.offs, [torch.int32])
            check_shape("offs", self.offs, G=None)
            check_device("offs", self.offs, self.data.device)
        _check_decode_scale(self)
        if self.scale.shape != (needed := _scale_shape(self)):
            raise ValueError(
                f"scale must have shape {needed} for {self.format} data of shape {tuple(self.data.shape)} "
                f"cast along dim {self.dim}; got {tuple(self.scale.shape)}"
            )

    @property
    def shape(self) -> torch.Size:
        """The shape in elements, which `dequantize` returns."""
        sizes = list(self.data.shape)
        sizes[self.dim] *= FORMATS[self.format].element.per_byte
        return torch.Size(sizes)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "Quantized":
        """The last two dimensions swapped, without a copy."""
        if self.offs is not None or self.data.dim() < 2:
            raise ValueError(
                "mT needs 2 or more dimensions and no groups; "
                f"got shape {tuple(self.shape)}{'' if self.offs is None else ' with offs'}"
            )
        return dataclasses.replace(self, data=self.data.mT, dim=-3 - self.dim)

    def to(self, device: torch.device | str | int) -> "Quantized":
        device = torch.device(device)
        parts = {
            # As bytes, since torch's deterministic mode cannot allocate every narrow dtype.
            name: part.view(torch.uint8).to(device).view(part.dtype)
            if part.itemsize == 1
            else part.to(device)
            for name, part in vars(self).items()
            if isinstance(part, torch.Tensor)
        }
        return dataclasses.replace(self, **parts)  # type: ignore[arg-type]

    @staticmethod
    def stack(matrices: Sequence["Quantized"]) -> "Quantized":
        """Join like matrices, such as each expert's weight, along a new first dimension."""
        kinds = {
            (tuple(q.shape), q.format, q.dim, q.swizzled, q.decode_scale is None, has_row_scales(q))
            for q in matrices
        }
        if len(kinds) != 1 or any(q.data.dim() < 2 or q.offs is not None for q in matrices):
            raise ValueError(
                "stack needs one or more matrices of one shape, format, dim and layout, without groups; "
                f"got {sorted(kind[:4] for kind in kinds)}"
            )
        first = matrices[0]
        data = _stack([oriented_data(q) for q in matrices])
        decode_scales = [q.decode_scale for q in matrices if q.decode_scale is not None]
        return dataclasses.replace(
            first,
            data=data if first.dim == -1 else data.mT,
            scale=_stack([q.scale for q in matrices]),
            decode_scale=_stack(decode_scales) if decode_scales else None,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each element times its scales, computed in float32."""
        check_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        spec = FORMATS[self.format]
        if spec.is_micro:
            values = micro_values.dequantize_as_one_op(as_operand(self), self.dim, self.offs)
        else:
            data = oriented_data(self)
            values = data.float() * spec.expand_scale(plain_scale(self), data.shape)
        return (values if self.dim == -1 else values.mT).to(dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It replaces any file at `path`, atomically."""
        tensors = (oriented_data(self), self.scale, self.offs, self.decode_scale)
        quantized_files.save(quantized_files.Stored(*tensors, self.format, self.dim, self.swizzled), path)

    @staticmethod
    def load(
        path: str | os.PathLike[str], name: str | None = None, *, device: torch.device | str = "cpu"
    ) -> "Quantized":
        """Read what `save` wrote, or the weight `name` and its scales from an FP8, MXFP4 or NVFP4 checkpoint.

        A checkpoint is a safetensors file, or a model's folder with or without shards.
        """
        return quantized_files.load(Quantized, path, name, torch.device(device))


def _stack(parts: list[torch.Tensor]) -> torch.Tensor:
    """As bytes, since torch cannot join every narrow dtype."""
    dtype = parts[0].dtype
    return torch.stack([part.view(torch.uint8) if dtype.itemsize == 1 else part for part in parts]).view(
        dtype
    )


def check_cast_dim(x: torch.Tensor, format: str, dim: int) -> None:
    if not isinstance(dim, int) or dim not in (-1, -2):
        raise ValueError(f"dim must be the int -1 or -2; got {dim!r}")
    rank = 2 if dim == -2 or FORMATS[format].height > 1 else 1
    if x.dim() < rank:
        raise ValueError(
            f"{format} along dim {dim} needs {rank} or more dimensions; got shape {tuple(x.shape)}"
        )


def check_whole_blocks(shape: torch.Size, format: str, dim: int) -> None:
    spec = FORMATS[format]
    if spec.is_micro and shape[dim] % spec.length:
        raise ValueError(
            f"{format} needs a multiple of {spec.length} elements along dim {dim}; got shape {tuple(shape)}"
        )


def oriented_data(q: Quantized) -> torch.Tensor:
    """The elements, with the cast dimension last."""
    return q.data if q.dim == -1 else q.data.mT


def has_row_scales(q: Quantized) -> bool:
    return q.decode_scale is not None and q.decode_scale.dim() == q.data.dim()


def as_operand(q: Quantized) -> operand.Operand:
    data, scale = oriented_data(q).view(torch.uint8), q.scale.view(torch.uint8)
    decode_scale = None if q.decode_scale is None else q.decode_scale.detach().contiguous()
    return operand.Operand(data.contiguous(), scale.contiguous(), decode_scale, q.format, q.swizzled)


def plain_scale(q: Quantized) -> torch.Tensor:
    """A blockwise format's scales, indexed like `oriented_data` whether or not they are swizzled."""
    spec = FORMATS[q.format]
    if q.swizzled and spec.height > 1:
        return q.scale.mT[..., : ceil_div(q.data.shape[q.dim], spec.length)]
    return q.scale


def swizzle_scale(scale: torch.Tensor, format: str) -> torch.Tensor:
    """A blockwise format's plain scales, rearranged into what torch's `scaled_mm` takes on Hopper."""
    if FORMATS[format].height > 1:
        return torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4)).mT
    if scale.dim() < 2:
        return scale
    return scale.mT.clone(memory_format=torch.contiguous_format).mT


def _check_decode_scale(q: Quantized) -> None:
    if q.decode_scale is None:
        return
    if not FORMATS[q.format].has_tensor_scale:
        raise ValueError(f"{q.format} has no tensor-wide scale, so decode_scale must be None")
    check_tensor("decode_scale", q.decode_scale, [torch.float32])
    check_device("decode_scale", q.decode_scale, q.data.device)
    needed = operand.decode_scale_shape(q.shape, _group_count(q))
    if has_row_scales(q) and q.offs is None:
        needed = (*oriented_data(q).shape[:-1], 1)
    if q.decode_scale.shape != needed:
        raise ValueError(f"decode_scale must have shape {needed}; got {tuple(q.decode_scale.shape)}")


def _group_count(q: Quantized) -> int | None:
    return None if q.offs is None else q.offs.shape[0]


def _scale_shape(q: Quantized) -> tuple[int, ...]:
    spec, lines = FORMATS[q.format], oriented_data(q).shape[:-1]
    along = ceil_div(q.shape[q.dim], spec.length)
    if spec.is_micro:
        return operand.scale_shape((*lines, along), q.dim, _group_count(q), q.swizzled)
    if spec.height == 1:
        return (*lines, along)
    across = ceil_div(lines[-1], spec.height)
    return (*lines[:-1], *((round_up(along, 4), across) if q.swizzled else (across, along)))
