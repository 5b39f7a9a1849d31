"""The FP8 casts in plain PyTorch. The kernels match these bit for bit."""

import torch
from torch.nn.functional import pad

from narrowgauge.core.formats import BLOCK, E4M3, E4M3_MAX, ELEMENTS
from narrowgauge.core.groups import GROUP, START_ROW, RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant import rounding


def cast_fp8(
    x: torch.Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
    routed: RowBlocks | None,
) -> None:
    x = x if gather is None else x[gather]
    x = padded = (x if x.dim() == 3 else x[None]).to(via).float()
    if blocks is not None:
        x, padded = _split_groups(x, blocks)
    if rowwise is not None:
        _cast_rows(x, rowwise, rule)
    if colwise is not None:
        _cast_rows(padded.mT, colwise, rule)


def recast_fp8(rowwise: Operand, colwise: Operand, blocks: RowBlocks, rule: str) -> None:
    x = (rowwise.data.float() * rowwise.scale[..., None]).permute(1, 2, 0, 3).flatten(2)
    cast_fp8(x[..., : colwise.data.shape[2]], None, colwise, blocks, rule, torch.bfloat16, None, None)


def _split_groups(x: torch.Tensor, blocks: RowBlocks) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` with its tail zeroed, and `x` with every block of rows padded to 128."""
    row = torch.arange(blocks.rows, device=x.device)
    starts = blocks.table[:, START_ROW].long()
    block = torch.searchsorted(starts, row, right=True) - 1
    x = x.masked_fill((blocks.table[block, GROUP] == blocks.groups)[:, None], 0)
    padded = x.new_zeros(1, blocks.capacity * BLOCK, x.shape[2])
    padded[:, block * BLOCK + row - starts[block]] = x
    return x, padded


def _cast_rows(x: torch.Tensor, out: Operand, rule: str) -> None:
    k_blocks, matrices, rows, _ = out.data.shape
    x = pad(x, (0, -x.shape[2] % BLOCK, 0, -rows % out.height))
    tiles = x.reshape(matrices, out.scale.shape[2], out.height, k_blocks, BLOCK)
    magnitudes = tiles.abs().nan_to_num(0, 0) if rule == "mxfp8" else tiles.abs()
    scaled, scale = _apply_rule(tiles, magnitudes.amax((2, 4), keepdim=True), rule)
    codes = rounding.encode(scaled, ELEMENTS["e4m3"]).view(E4M3)
    out.data.copy_(codes.flatten(1, 2)[:, :rows].permute(2, 0, 1, 3))
    out.scale.copy_(scale[:, :, 0, :, 0].permute(2, 0, 1))


def _apply_rule(x: torch.Tensor, amax: torch.Tensor, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The values to round, and their decode scales."""
    # Tensors, not numbers: torch turns a division with a number into a reciprocal and a product.
    one, largest = torch.ones_like(amax), torch.full_like(amax, E4M3_MAX)
    if rule == "torchao":
        multiplier = largest / amax.clamp(min=1e-12)
        return x * multiplier, one / multiplier
    if rule == "mxfp8":
        _, multiplier = rounding.choose_power(amax, ELEMENTS["e4m3"], "rceil")
        return x.masked_fill(x.isinf(), torch.nan) * multiplier, one / multiplier
    if rule == "divide":
        scale = amax / largest
        return x / torch.where(scale == 0, one, scale), scale
    scale = amax.clamp(min=1e-4) / largest
    if rule == "ue8m0":
        bits = scale.view(torch.int32)
        exponent = ((bits >> 23) & 0xFF) + ((bits & 0x7FFFFF) != 0)
        scale = (exponent.clamp(1, 254) << 23).view(torch.float32)
    return x * (one / scale), scale
