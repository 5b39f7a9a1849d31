"""What the bytes of a microscaled tensor mean, in plain PyTorch. Nothing here waits for the device."""

import math
from typing import Any

import torch

from narrowgauge.core.formats import BLOCK, E4M3, FORMATS, round_up
from narrowgauge.core.groups import group_bounds, group_of_each, pad_bounds
from narrowgauge.core.operand import Operand


def swizzled_index(
    lines: int, blocks: int, device: torch.device, dim: int, ends: torch.Tensor | None
) -> torch.Tensor:
    """Where each of one matrix's scales lies once swizzled; -1 for those past the last group.

    `ends` counts lines with dim -1, and blocks with dim -2. Each group is swizzled alone.
    """
    line, block = torch.arange(lines, device=device)[:, None], torch.arange(blocks, device=device)[None]
    start, atoms = torch.zeros_like(block), torch.full_like(block, round_up(blocks, 4) // 4)
    in_tail = block < 0
    if ends is not None:
        length, multiple = (lines, BLOCK) if dim == -1 else (blocks, 4)
        bounds = group_bounds(ends, length)
        padded, (group, place) = pad_bounds(bounds, multiple), group_of_each(bounds, length)
        if dim == -1:
            line, in_tail = (padded[group] + place)[:, None], (group == len(ends))[:, None]
        else:
            block, in_tail = place[None], (group == len(ends))[None]
            start, atoms = padded[group] * round_up(lines, BLOCK), padded.diff()[group] // 4
    atom = line // BLOCK * atoms + block // 4
    index = start + 512 * atom + 16 * (line % 32) + 4 * (line % BLOCK // 32) + block % 4
    return index.masked_fill(in_tail, -1)


def e4m3_values(codes: torch.Tensor) -> torch.Tensor:
    """Dense float32. On a CPU torch converts e4m3 one element at a time, which takes three times as long."""
    table = torch.arange(256, dtype=torch.uint8, device=codes.device).view(E4M3).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def element_values(cast: Operand) -> torch.Tensor:
    """float32, shaped (..., lines, blocks, elements)."""
    spec, codes = FORMATS[cast.format], cast.data
    if spec.element.per_byte == 1:
        values = codes.view(spec.element.dtype).float()
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        # Spread like this, an e2m1 code is the e4m3 code of a 64th of its value.
        values = e4m3_values((nibbles & 7) << 2 | (nibbles & 8) << 4) * 64
    return values.unflatten(-1, (cast.line_blocks, spec.length))


def plain_scale_codes(cast: Operand, dim: int, offs: torch.Tensor | None) -> torch.Tensor:
    """Bytes, shaped (..., lines, blocks). `offs` are the data's own ends."""
    codes = cast.scale
    if cast.swizzled:
        (*stack, lines, _), blocks = torch.atleast_2d(cast.data).shape, cast.line_blocks
        index = swizzled_index(lines, blocks, codes.device, dim, _ends_in_scales(offs, cast, dim))
        flat = codes.reshape(*stack, codes.numel() // max(math.prod(stack), 1))
        # Index -1 finds the zero that the padding adds.
        codes = torch.nn.functional.pad(flat, (0, 1))[..., index].view(*cast.data.shape[:-1], blocks)
    return codes


def block_scales(cast: Operand, dim: int, offs: torch.Tensor | None) -> torch.Tensor:
    """`plain_scale_codes` decoded to float32, without the tensor-wide scale."""
    codes = plain_scale_codes(cast, dim, offs)
    if FORMATS[cast.format].scale == E4M3:
        return codes.view(E4M3).float()
    bits = (codes.int() << 23).clamp(min=0x400000).masked_fill(codes == 255, 0x7FC00000)
    return bits.view(torch.float32)


def broadcast_by_group(
    per_group: torch.Tensor, shape: torch.Size, dim: int, ends: torch.Tensor | None
) -> torch.Tensor:
    """One value for each matrix, group or row, to broadcast against scales of `shape`. The tail gets 1."""
    if ends is None and per_group.numel() != math.prod(shape[:-2]):
        return per_group.view(*shape[:-1], 1)
    if ends is None:
        return per_group.view(*shape[:-2], *[1] * len(shape[-2:]))
    length = shape[0 if dim == -1 else 1]
    values = torch.nn.functional.pad(per_group, (0, 1), value=1)
    values = values[group_of_each(group_bounds(ends, length), length)[0]]
    return values[:, None] if dim == -1 else values[None]


def dequantize(cast: Operand, dim: int, offs: torch.Tensor | None) -> torch.Tensor:
    """float32, with the cast dimension last."""
    scale = block_scales(cast, dim, offs)
    if cast.decode_scale is not None:
        ends = _ends_in_scales(offs, cast, dim)
        scale = scale * broadcast_by_group(cast.decode_scale, scale.shape, dim, ends)
    return (element_values(cast) * scale[..., None]).flatten(-2)


def dequantize_as_one_op(cast: Operand, dim: int, offs: torch.Tensor | None) -> torch.Tensor:
    """Kept from Inductor, whose kernels cannot read FP4 or e8m0, even through a view."""
    if not torch.compiler.is_compiling():
        return dequantize(cast, dim, offs)
    return _op(cast.data, cast.scale, cast.decode_scale, cast.format, cast.swizzled, dim, offs)


@torch.library.custom_op("narrowgauge::dequantize_micro", mutates_args=())
def _op(
    data: torch.Tensor,
    scale: torch.Tensor,
    decode_scale: torch.Tensor | None,
    format: str,
    swizzled: bool,
    dim: int,
    offs: torch.Tensor | None,
) -> torch.Tensor:
    return dequantize(Operand(data, scale, decode_scale, format, swizzled), dim, offs).contiguous()


@_op.register_fake
def _(*arguments: Any) -> torch.Tensor:
    cast = Operand(*arguments[:5])
    return cast.data.new_empty((*cast.data.shape[:-1], cast.length), dtype=torch.float32)


def _ends_in_scales(offs: torch.Tensor | None, cast: Operand, dim: int) -> torch.Tensor | None:
    return offs if offs is None or dim == -1 else offs // FORMATS[cast.format].length
