"""`ng.quantize` and its checks."""

import math

import torch

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_flag,
    check_integer,
    check_shape,
    check_tensor,
)
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.groups import check_offs
from narrowgauge.core.operand import decode_scale_shape
from narrowgauge.core.quantized import Quantized, check_cast_dim, check_whole_blocks, swizzle_scale
from narrowgauge.quant.blockwise import op as blockwise
from narrowgauge.quant.micro import op as micro

_FLOAT32 = torch.finfo(torch.float32)


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    dim: int = -1,
    rule: str | None = None,
    offs: torch.Tensor | None = None,
    swizzle: bool = False,
    encode_scale: torch.Tensor | float | None = None,
    decode_scale: torch.Tensor | float | None = None,
    per_row: bool = False,
    seed: torch.Tensor | int | None = None,
) -> Quantized:
    """Cast `x` to a block-scaled format. The result carries no gradient.

    Args:
        x: bfloat16, float16 or float32, with any strides. Leading dimensions form a stack.
        format: "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp8_e5m2", "mxfp4" or "nvfp4". Only the first two
            allow partial blocks.
        dim: The dimension that blocks run along, one of the last two. -2 is the cast of the transpose,
            with `data` transposed back.
        rule: How a block's scale is chosen. The default comes first: "torchao", "deepgemm", "ue8m0" or
            "divide" for FP8; "rceil" or "floor" for MX; "mslk", "torchao" or "four_over_six" for NVFP4.
        offs: int32 ends of groups of rows, for a 2-D `x`. Rows past the last end count as zeros. With
            `dim=-2` each group is zero-padded to whole blocks, and the result's `offs` are the padded ends.
        swizzle: Lay the scales out for torch's `scaled_mm` and `scaled_grouped_mm`.
        encode_scale, decode_scale: NVFP4's tensor-wide scale, in either convention: one value, or one for
            each matrix or group. Without them it is computed for each matrix or group.
        per_row: Compute that scale for each row instead, or with `dim=-2` for each column.
        seed: Round FP4 elements stochastically. An int, or an int64 tensor of one element on x's device,
            which a CUDA graph reads anew. An element's draw depends only on the seed and its position.
    """
    check_tensor("x", x)
    check_choice("format", format, FORMATS)
    spec = FORMATS[format]
    rule = spec.rules[0] if rule is None else rule
    check_choice(f"rule for {format}", rule, spec.rules)
    if isinstance(dim, int) and dim >= 0 and x.dim() - dim in (1, 2):
        dim -= x.dim()
    check_cast_dim(x, format, dim)
    if offs is not None:
        check_shape("x, when offs is given,", x, M=None, K=None)
        check_offs(offs, x, None)
        if spec.height > 1 and dim == -1:
            raise ValueError(f"{format} blocks span rows, so with offs it needs dim=-2; got dim=-1")
    pads_groups = offs is not None and dim == -2
    if not pads_groups:
        check_whole_blocks(x.shape, format, dim)
    given, kind = _given_scale(x, format, offs, encode_scale, decode_scale)
    _check_per_row(per_row, format, offs, given)
    seed = None if seed is None else _as_seed(seed, x, format, rule)

    x, swizzle, backend = x.detach(), bool(swizzle), choose_backend(x.device)
    if spec.is_micro:
        data, scale, computed, ends = micro.quantize(
            x, offs, given, seed, kind, format, dim, rule, swizzle, per_row, backend
        )
        data, scale = data.view(spec.element.dtype), scale.view(spec.scale)
    else:
        data, scale, ends = blockwise.quantize(x, offs, spec.height, dim, rule, backend)
        ends = ends if pads_groups or offs is None else offs.clone()
        scale, computed = swizzle_scale(scale, format) if swizzle else scale, None
    return Quantized(
        data=data if dim == -1 else data.mT,
        scale=scale,
        format=format,
        dim=dim,
        swizzled=swizzle,
        offs=None if offs is None else ends,
        decode_scale=computed if spec.has_tensor_scale else None,
    )


def _check_per_row(per_row: bool, format: str, offs: torch.Tensor | None, given: torch.Tensor | None) -> None:
    check_flag("per_row", per_row)
    if per_row and not FORMATS[format].has_tensor_scale:
        raise ValueError(f"{format} has no second scale, so per_row must be False")
    if per_row and (offs is not None or given is not None):
        raise ValueError(
            "per_row computes each row's scale, so it takes no offs, encode_scale or decode_scale"
        )


def _as_seed(seed: torch.Tensor | int, x: torch.Tensor, format: str, rule: str) -> torch.Tensor:
    if FORMATS[format].element.name != "e2m1":
        raise ValueError(f"only mxfp4 and nvfp4 round stochastically, so seed must be None; got {format}")
    if rule == "four_over_six":
        raise ValueError("four_over_six chooses by the error of rounding to nearest, so seed must be None")
    if not isinstance(seed, torch.Tensor):
        check_integer("seed", seed, 0, 2**63 - 1)
        return x.new_ones((), dtype=torch.int64) * seed
    check_tensor("seed", seed, [torch.int64])
    check_device("seed", seed, x.device)
    if seed.numel() != 1:
        raise ValueError(f"seed must hold one value; got shape {tuple(seed.shape)}")
    return seed.reshape(())


def _given_scale(
    x: torch.Tensor,
    format: str,
    offs: torch.Tensor | None,
    encode_scale: torch.Tensor | float | None,
    decode_scale: torch.Tensor | float | None,
) -> tuple[torch.Tensor | None, str]:
    """The user's tensor-wide scale, flat, and the name of the argument that it came in."""
    name, given = ("encode_scale", encode_scale) if decode_scale is None else ("decode_scale", decode_scale)
    if given is None:
        return None, name
    if not FORMATS[format].has_tensor_scale:
        raise ValueError(f"{format} has no tensor-wide scale, so encode_scale and decode_scale must be None")
    if encode_scale is not None and decode_scale is not None:
        raise ValueError("give encode_scale or decode_scale, which are reciprocals; got both")
    if isinstance(given, int | float):
        if not _FLOAT32.tiny <= given <= _FLOAT32.max:
            raise ValueError(f"{name} must be positive and within float32's range; got {given}")
        # As a product, since torch.compile would make a fill value a constant of its graph.
        given = x.new_ones((), dtype=torch.float32) * given
    check_tensor(name, given, [torch.float32])
    check_device(name, given, x.device)
    needed = decode_scale_shape(x.shape, None if offs is None else offs.shape[0])
    if given.shape != needed and given.numel() != 1:
        raise ValueError(f"{name} must hold one value or have shape {needed}; got {tuple(given.shape)}")
    return given.detach().reshape(-1).expand(math.prod(needed)), name
