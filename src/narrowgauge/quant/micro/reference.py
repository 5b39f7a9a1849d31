"""The microscaled casts in plain PyTorch. The kernels match these bit for bit."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.core import formats, micro_values
from narrowgauge.core.formats import E4M3, ELEMENTS, FORMATS
from narrowgauge.core.groups import group_bounds, group_of_each, pad_bounds
from narrowgauge.core.operand import Operand
from narrowgauge.quant import rounding
from narrowgauge.quant.micro.cast import LEAST_BIASED_EXPONENT, NO_AMAX, ROW_EXPONENT, Job

_FLOAT32_MAX = torch.finfo(torch.float32).max


def find_amax(x: Tensor, offs: Tensor | None, via: torch.dtype, amax: Tensor) -> None:
    """Raise `amax` to the bits of each matrix's or group's largest finite magnitude."""
    if not x.numel():
        return
    bits = x.to(via).float().abs().nan_to_num(0, 0).view(torch.int32)
    if offs is None:
        amax.copy_(bits.amax((-2, -1)))
    else:
        group, _ = group_of_each(group_bounds(offs, x.shape[-2]), x.shape[-2])
        with_tail = pad(amax, (0, 1)).scatter_reduce(0, group, bits.amax(-1).flatten(), "amax")
        amax.copy_(with_tail[:-1])


def normalize_rows(x: Tensor, out: Tensor, row_scale: Tensor) -> None:
    x = x.to(out.dtype).float()
    exponent = pad(x.abs().nan_to_num(0, 0), (0, 1)).amax(1).view(torch.int32) >> 23
    row_scale.view(torch.int32).copy_(exponent.clamp(min=LEAST_BIASED_EXPONENT) - ROW_EXPONENT << 23)
    out.copy_(x / row_scale[:, None])


def cast(job: Job) -> None:
    x = job.x.to(job.via).float()
    x = x if x.dim() == 3 else x[None]
    height, length = x.shape[1], FORMATS[job.target.format].length
    scales = None
    if job.given is not None and job.target.decode_scale is not None:
        scales = _tensor_scales(job.given, job.given_as, job.rule)
        job.target.decode_scale.view(-1).copy_(scales[1])

    ends, columns = None, x.mT
    if job.offs is not None:
        bounds = group_bounds(job.offs, height)
        ends, (group, place) = bounds[1:-1], group_of_each(bounds, height)
        x = x.masked_fill((group == len(ends))[:, None], 0)
        if job.padded_ends is not None:
            job.padded_ends.copy_(pad_bounds(bounds, 1 if job.colwise is None else length)[1:-1])
    if job.rowwise is not None:
        _cast_lines(x, job.rowwise, job, scales, -1, ends)
    if job.colwise is not None:
        if job.offs is not None:
            padded = pad_bounds(bounds, length)
            columns = x.new_zeros(1, x.shape[2], job.colwise.length)
            columns[..., padded[group] + place] = x.mT
            ends = padded[1:-1] // length
        _cast_lines(columns, job.colwise, job, scales, -2, ends)


def decode(cast: Operand, dim: int, offs: Tensor | None, out: Tensor, row_scales: Tensor | None) -> None:
    height, width = out.shape[-2:]
    own_ends, row = offs, torch.arange(height, device=out.device)
    if offs is not None and dim == -2:
        bounds = group_bounds(offs, height)
        padded = pad_bounds(bounds, FORMATS[cast.format].length)
        group, place = group_of_each(bounds, height)
        own_ends, row = padded[1:-1], padded[group] + place
    values = micro_values.dequantize(cast._replace(decode_scale=None), dim, own_ends)
    out.copy_((values if dim == -1 else values.mT)[..., row, :width])
    if row_scales is not None and cast.decode_scale is not None:
        row_scales[:, None] = micro_values.broadcast_by_group(cast.decode_scale, out.shape, -1, offs)


def _tensor_scales(given: Tensor, given_as: str, rule: str) -> tuple[Tensor, Tensor]:
    """The encode and decode scales."""
    # Tensors, not numbers: torch turns a division with a number into a reciprocal and a product.
    one = torch.ones_like(given, dtype=torch.float32)
    if given_as == "amax":
        amax = given.view(torch.float32)
        amax = amax.clamp(min=formats.NVFP4_LEAST_AMAX).masked_fill(amax == 0, formats.NVFP4_ZERO_AMAX)
        span, empty = one * formats.NVFP4_RANGE, given == NO_AMAX
        if rule == "mslk":
            given, given_as = (span / amax).masked_fill(empty, _FLOAT32_MAX), "encode_scale"
        else:
            given, given_as = (amax / span).masked_fill(empty, 1), "decode_scale"
    inverse = (one / given).clamp(max=_FLOAT32_MAX)
    return (given, inverse) if given_as == "encode_scale" else (inverse, given)


def _cast_lines(
    x: Tensor, out: Operand, job: Job, scales: tuple[Tensor, Tensor] | None, dim: int, ends: Tensor | None
) -> None:
    """Cast (matrices, lines, length) along its last dimension. `ends` counts lines or, for dim -2, blocks."""
    spec, length = FORMATS[out.format], out.length
    blocks = pad(x, (0, length - x.shape[2])).unflatten(2, (out.line_blocks, spec.length))
    amax = blocks.abs().amax(3)
    # Groups are in one matrix.
    shape = amax.shape if ends is None else amax.shape[1:]
    if scales is None:
        codes, factor = rounding.choose_power(amax, spec.element, job.rule)
    else:
        encode, decode = (micro_values.broadcast_by_group(scale, shape, dim, ends) for scale in scales)
        amax = amax.masked_fill(amax.isinf(), torch.nan) if job.given_as == "amax" else amax
        codes, factor = _choose_nvfp4(amax, encode, decode, job.rule)
    out.data.copy_(
        rounding.encode((blocks * factor[..., None]).flatten(2), spec.element).view(out.data.shape)
    )

    index = micro_values.swizzled_index(amax.shape[1], amax.shape[2], x.device, dim, ends)
    codes = codes.byte().masked_fill(index < 0, 0)
    if out.swizzled:
        # The tail's zeros land in one spare byte at the end.
        flat = codes.new_zeros(len(codes), out.scale.numel() // max(len(codes), 1) + 1)
        flat[:, index] = codes
        codes = flat[:, :-1]
    out.scale.copy_(codes.reshape(out.scale.shape))


def _choose_nvfp4(amax: Tensor, encode: Tensor, decode: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """The e4m3 scale's code, and what the block's values are multiplied by."""
    unit = amax / torch.full_like(amax, ELEMENTS["e2m1"].largest)
    wanted = (unit * encode).clamp(min=2**-9) if rule == "mslk" else (unit / decode).clamp(min=2**-6)
    codes = rounding.encode(wanted, ELEMENTS["e4m3"])
    return codes, (encode / codes.view(E4M3).float()).clamp(max=_FLOAT32_MAX)
