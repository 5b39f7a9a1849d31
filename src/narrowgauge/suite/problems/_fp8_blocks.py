"""Blockwise FP8 in plain PyTorch, and values to cast."""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw


def scale_blocks(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """The values that are rounded to e4m3, and each block's scale."""
    blocks = x.unflatten(-1, (-1, block_size)).float()
    largest = blocks.abs().amax(-1, keepdim=True)
    # On a GPU, torch would turn a division by a number into a product with its reciprocal.
    scales = largest / torch.full_like(largest, 448)
    return (blocks / scales.where(scales != 0, 1)).flatten(-2), scales.squeeze(-1)


def encode_blocks(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    values, scales = scale_blocks(x, block_size)
    return values.to(torch.float8_e4m3fn), scales


def decode_blocks(codes: Tensor, scales: Tensor, block_size: int) -> Tensor:
    wide = torch.promote_types(scales.dtype, torch.float32)
    return (codes.reshape(-1, block_size).to(wide) * scales.reshape(-1, 1)).view(codes.shape)


def draw_blocks(draw: Draw, rows: int, columns: int, block_size: int) -> Tensor:
    """Each block has a magnitude of its own."""
    magnitudes = draw.normal(rows, columns // block_size, 1, scale=0.5).exp()
    return (draw.normal(rows, columns // block_size, block_size) * magnitudes).flatten(1)
