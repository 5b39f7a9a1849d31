"""The microscaled casts in plain PyTorch. The kernels match these bit for bit."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.core import formats, micro_values
from narrowgauge.core.formats import E4M3, ELEMENTS, FORMATS
from narrowgauge.core.groups import group_bounds, group_of_each, pad_bounds
from narrowgauge.core.operand import Operand, empty_micro
from narrowgauge.quant import rounding
from narrowgauge.quant.micro.cast import LEAST_BIASED_EXPONENT, NO_AMAX, ROW_BOUND, ROW_EXPONENT, Job

_FLOAT32_MAX = torch.finfo(torch.float32).max


def find_amax(x: Tensor, offs: Tensor | None, via: torch.dtype, amax: Tensor, per_row: bool) -> None:
    """Raise `amax` to the bits of each matrix's, group's or row's largest finite magnitude."""
    if not x.numel():
        return
    bits = x.to(via).float().abs().nan_to_num(0, 0).view(torch.int32)
    if offs is None:
        amax.copy_(bits.amax(-1 if per_row else (-2, -1)).flatten())
    else:
        group, _ = group_of_each(group_bounds(offs, x.shape[-2]), x.shape[-2])
        with_tail = pad(amax, (0, 1)).scatter_reduce(0, group, bits.amax(-1).flatten(), "amax")
        amax.copy_(with_tail[:-1])


def normalize_rows(x: Tensor, out: Tensor, row_scale: Tensor) -> None:
    x = x.to(out.dtype).float()
    exponent = pad(x.abs().nan_to_num(0, 0), (0, 1)).amax(1).view(torch.int32) >> 23
    row_scale.view(torch.int32).copy_(exponent.clamp(min=LEAST_BIASED_EXPONENT) - ROW_EXPONENT << 23)
    out.copy_(x / row_scale[:, None])


def round_weights(
    x: Tensor, amax: Tensor, rule: str, via: torch.dtype, out: Tensor, decode_scale: Tensor
) -> None:
    codes = empty_micro(x, x.shape, "nvfp4", -1, None, False)._replace(decode_scale=decode_scale)
    cast(Job(x, codes, None, rule, via, given=amax, given_as="amax"))
    decode(codes, -1, None, out, None)


def round_rows(x: Tensor, rule: str, out: Tensor, decode_scale: Tensor) -> None:
    power, bound = x.new_empty(len(x), dtype=torch.float32), x.new_full((1,), ROW_BOUND, dtype=torch.int32)
    normalize_rows(x, out, power)
    round_weights(out[None], bound, rule, out.dtype, out[None], shared := power.new_empty(1))
    out.mul_(power[:, None])
    decode_scale.copy_(shared)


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
        _cast_lines(x, job.rowwise, job, scales, -1, ends, None)
    if job.colwise is not None:
        positions = None
        if job.offs is not None:
            padded = pad_bounds(bounds, length)
            columns = x.new_zeros(1, x.shape[2], job.colwise.length)
            columns[..., padded[group] + place] = x.mT
            positions = place.new_zeros(job.colwise.length)
            positions[padded[group] + place] = torch.arange(height, device=x.device)
            ends = padded[1:-1] // length
        _cast_lines(columns, job.colwise, job, scales, -2, ends, positions)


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
        span = one * (formats.FOUR_OVER_SIX_RANGE if rule == "four_over_six" else formats.NVFP4_RANGE)
        empty = given == NO_AMAX
        if rule != "torchao":
            given, given_as = (span / amax).masked_fill(empty, _FLOAT32_MAX), "encode_scale"
        else:
            given, given_as = (amax / span).masked_fill(empty, 1), "decode_scale"
    inverse = (one / given).clamp(max=_FLOAT32_MAX)
    return (given, inverse) if given_as == "encode_scale" else (inverse, given)


def _cast_lines(
    x: Tensor,
    out: Operand,
    job: Job,
    scales: tuple[Tensor, Tensor] | None,
    dim: int,
    ends: Tensor | None,
    positions: Tensor | None,
) -> None:
    """Cast (matrices, lines, length) along its last dimension. `ends` counts lines or, for dim -2, blocks.

    `positions` are where the elements of a line were before its groups were padded.
    """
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
        codes, factor = _choose_nvfp4(amax, 6, encode, decode, job)
        if job.rule == "four_over_six":
            other = _choose_nvfp4(amax, 4, encode, decode, job)
            is_better = _error(blocks, *other) < _error(blocks, codes, factor)
            codes, factor = other[0].where(is_better, codes), other[1].where(is_better, factor)
    values = (blocks * factor[..., None]).flatten(2)
    if job.seed is not None:
        lines = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(*x.shape[:2], 1)
        positions = torch.arange(length, device=x.device) if positions is None else positions
        values = rounding.round_stochastically(values, rounding.uniform(job.seed, lines, positions))
    out.data.copy_(rounding.encode(values, spec.element).view(out.data.shape))

    index = micro_values.swizzled_index(amax.shape[1], amax.shape[2], x.device, dim, ends)
    codes = codes.byte().masked_fill(index < 0, 0)
    if out.swizzled:
        # The tail's zeros land in one spare byte at the end.
        flat = codes.new_zeros(len(codes), out.scale.numel() // max(len(codes), 1) + 1)
        flat[:, index] = codes
        codes = flat[:, :-1]
    out.scale.copy_(codes.reshape(out.scale.shape))


def _choose_nvfp4(
    amax: Tensor, largest: int, encode: Tensor, decode: Tensor, job: Job
) -> tuple[Tensor, Tensor]:
    """The code of the e4m3 scale that takes amax to `largest`, and what the block is multiplied by."""
    unit = amax / torch.full_like(amax, largest)
    wanted = (unit / decode).clamp(min=2**-6) if job.rule == "torchao" else (unit * encode).clamp(min=2**-9)
    codes = rounding.encode(wanted, ELEMENTS["e4m3"])
    if job.seed is not None:
        # Upwards, since an element that saturates would be biased.
        codes += (codes.view(E4M3).float() < wanted) & (codes < 0x7E)
    return codes, (encode / codes.view(E4M3).float()).clamp(max=_FLOAT32_MAX)


def _error(blocks: Tensor, codes: Tensor, factor: Tensor) -> Tensor:
    """Each block's squared error in float16, summed as integers, and so the same in any order."""
    magnitude = (blocks.abs() * factor[..., None]).half().double()
    fraction, exponent = (2 + (magnitude - rounding.nearest_e2m1(magnitude.clamp(max=6))).square()).frexp()
    # How far its bits lie above those of 2.
    steps = (fraction * 2**11).round() + (exponent - 3) * 2**10
    return steps.sum(3).float() * codes.view(E4M3).float().square()
