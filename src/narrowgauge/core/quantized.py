"""The quantized tensor that users hold."""

from dataclasses import dataclass

import torch

from narrowgauge.core.errors import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_dtype,
    check_shape,
    check_tensor,
)
from narrowgauge.core.formats import E4M3, FORMATS, ceil_div, round_up


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """Narrow elements and the scales that decode them. `ng.quantize` makes one; so can you, from parts.

    Attributes:
        data: The elements, in the shape of the tensor that was cast.
        scale: Decode scales, one for each block. With `dim=-2` they are the scales of the transpose.
        format: The format's name.
        dim: -1 or -2, the dimension that the blocks run along.
        swizzled: Whether `scale` is laid out for torch's scaled matmuls.
        offs: The ends of the groups of rows in `data`, if it was cast with groups.
        decode_scale: A second, tensor-wide scale. The FP8 formats have none.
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
        check_tensor("data", self.data, [E4M3])
        check_tensor("scale", self.scale, [torch.float32])
        check_device("scale", self.scale, self.data.device)
        check_cast_dim(self.data, self.format, self.dim)
        if self.offs is not None:
            check_shape("data, when offs is given,", self.data, M=None, K=None)
            check_tensor("offs", self.offs, [torch.int32])
            check_shape("offs", self.offs, G=None)
            check_device("offs", self.offs, self.data.device)
        if self.decode_scale is not None:
            raise ValueError(f"{self.format} has no tensor-wide scale, so decode_scale must be None")
        needed = _scale_shape(oriented_data(self).shape, self.format, self.swizzled)
        if self.scale.shape != needed:
            raise ValueError(
                f"scale must have shape {needed} for {self.format} data of shape {tuple(self.data.shape)} "
                f"cast along dim {self.dim}; got {tuple(self.scale.shape)}"
            )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each element times its scale, computed in float32, in the shape of `data`."""
        check_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        height, length, _ = FORMATS[self.format]
        data = oriented_data(self)
        scale = plain_scale(self)
        if height > 1:
            scale = scale.repeat_interleave(height, -2)[..., : data.shape[-2], :]
        values = (data.float() * scale.repeat_interleave(length, -1)[..., : data.shape[-1]]).to(dtype)
        return values if self.dim == -1 else values.mT


def check_cast_dim(x: torch.Tensor, format: str, dim: int) -> None:
    if dim not in (-1, -2):
        raise ValueError(f"dim must be -1 or -2; got {dim!r}")
    rank = 2 if dim == -2 or FORMATS[format].height > 1 else 1
    if x.dim() < rank:
        raise ValueError(
            f"{format} along dim {dim} needs {rank} or more dimensions; got shape {tuple(x.shape)}"
        )


def oriented_data(q: Quantized) -> torch.Tensor:
    """The elements, with the cast dimension last."""
    return q.data if q.dim == -1 else q.data.mT


def plain_scale(q: Quantized) -> torch.Tensor:
    """The scales, indexed like `oriented_data` whether or not they are swizzled."""
    height, length, _ = FORMATS[q.format]
    if q.swizzled and height > 1:
        return q.scale.mT[..., : ceil_div(oriented_data(q).shape[-1], length)]
    return q.scale


def swizzle_scale(scale: torch.Tensor, format: str) -> torch.Tensor:
    """Plain scales, rearranged into what torch's `scaled_mm` takes on Hopper."""
    if FORMATS[format].height > 1:
        return torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4)).mT
    if scale.dim() < 2:
        return scale
    return scale.mT.clone(memory_format=torch.contiguous_format).mT


def _scale_shape(oriented_shape: torch.Size, format: str, swizzled: bool) -> tuple[int, ...]:
    height, length, _ = FORMATS[format]
    along = ceil_div(oriented_shape[-1], length)
    if height == 1:
        return (*oriented_shape[:-1], along)
    across = ceil_div(oriented_shape[-2], height)
    return (*oriented_shape[:-2], *((round_up(along, 4), across) if swizzled else (across, along)))
