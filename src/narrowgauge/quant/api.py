"""`ng.quantize`: checks and the custom op."""

import math

import torch

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_choice, check_shape, check_tensor
from narrowgauge.core.formats import BLOCK, E4M3, FORMATS, ceil_div
from narrowgauge.core.groups import RowBlocks, check_offs, empty_blocks, plan_blocks
from narrowgauge.core.panels import as_panels
from narrowgauge.core.quantized import Quantized, check_cast_dim, swizzle_scale
from narrowgauge.quant.cast import cast_fp8


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    dim: int = -1,
    rule: str | None = None,
    offs: torch.Tensor | None = None,
    swizzle: bool = False,
    encode_scale: torch.Tensor | None = None,
    decode_scale: torch.Tensor | None = None,
) -> Quantized:
    """Cast `x` to a block-scaled format. The result carries no gradient.

    Args:
        x: bfloat16, float16 or float32, with any sizes and strides. Leading dimensions form a stack.
        format: "fp8_1x128" or "fp8_128x128".
        dim: The dimension that blocks run along, one of the last two. -2 is the cast of the transpose,
            with `data` transposed back.
        rule: How a block's scale is chosen: "torchao" (default), "deepgemm", "ue8m0" or "divide".
        offs: int32 ends of groups of rows, for a 2-D `x`. Rows past the last end count as zeros. With
            `dim=-2` each group is zero-padded to whole blocks, and the result's `offs` are the padded ends.
        swizzle: Lay the scales out for `torch.nn.functional.scaled_mm`.
        encode_scale, decode_scale: For formats with a tensor-wide scale, which the FP8 ones are not.
    """
    check_tensor("x", x)
    check_choice("format", format, FORMATS)
    height, _, rules = FORMATS[format]
    rule = rules[0] if rule is None else rule
    check_choice(f"rule for {format}", rule, rules)
    if isinstance(dim, int) and dim >= 0 and x.dim() - dim in (1, 2):
        dim -= x.dim()
    check_cast_dim(x, format, dim)
    if encode_scale is not None or decode_scale is not None:
        raise ValueError(f"{format} has no tensor-wide scale, so encode_scale and decode_scale must be None")
    if offs is not None:
        check_shape("x, when offs is given,", x, M=None, K=None)
        check_offs(offs, x, None)
        if height > 1 and dim == -1:
            raise ValueError(f"{format} blocks span rows, so with offs it needs dim=-2; got dim=-1")

    data, scale, ends = _quantize(x.detach(), offs, height, dim, rule, choose_backend(x.device))
    return Quantized(
        data=data if dim == -1 else data.mT,
        scale=swizzle_scale(scale, format) if swizzle else scale,
        format=format,
        dim=dim,
        swizzled=swizzle,
        offs=ends if offs is not None and dim == -2 else offs,
    )


@torch.library.custom_op("narrowgauge::quantize_fp8", mutates_args=())
def _quantize(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Elements and scales with the cast dimension last, and the padded group ends."""
    blocks = None if offs is None else plan_blocks(offs, x.shape[0], backend)
    data_shape, scale_shape = _shapes(x, blocks, height, dim)
    if height == 1 and dim == -1:
        stack = x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
    else:
        stack = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    matrices, rows, panels = stack.shape[0], stack.shape[1 if dim == -1 else 2], scale_shape[-1]

    data = x.new_empty((matrices, rows, panels * BLOCK), dtype=E4M3)
    scale = x.new_empty((matrices, ceil_div(rows, height), panels), dtype=torch.float32)
    out = as_panels(data, scale, height)
    targets = (out, None) if dim == -1 else (None, out)
    cast_fp8(stack, *targets, backend=backend, blocks=blocks, rule=rule)

    if data.shape[2] != data_shape[-1]:
        data = data[..., : data_shape[-1]].clone(memory_format=torch.contiguous_format)
    ends = x.new_empty(0, dtype=torch.int32) if blocks is None else blocks.padded_ends()
    return data.view(data_shape), scale.view(scale_shape), ends


@_quantize.register_fake
def _(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    blocks = None if offs is None else empty_blocks(offs, x.shape[0])
    data_shape, scale_shape = _shapes(x, blocks, height, dim)
    ends = x.new_empty(0 if blocks is None else blocks.groups, dtype=torch.int32)
    return x.new_empty(data_shape, dtype=E4M3), x.new_empty(scale_shape, dtype=torch.float32), ends


def _shapes(x: torch.Tensor, blocks: RowBlocks | None, height: int, dim: int) -> tuple[list[int], list[int]]:
    data = list(x.shape if dim == -1 else x.mT.shape)
    if blocks is not None and dim == -2:
        data[-1] = blocks.capacity * BLOCK
    scale = [*data[:-1], ceil_div(data[-1], BLOCK)]
    if height > 1:
        scale[-2] = ceil_div(scale[-2], height)
    return data, scale
