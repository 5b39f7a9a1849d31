"""The form in which casts hand FP8 matrices to GEMMs."""

from typing import NamedTuple

import torch

from narrowgauge.core.formats import BLOCK, E4M3, ceil_div


class Panels(NamedTuple):
    """A stack of FP8 matrices, cut along the cast dimension into zero-padded panels of 128 elements.

    A panel is one step of a GEMM's main loop, and the extent of one scale.
    """

    data: torch.Tensor  # (matrices, panels, rows, 128), with a last stride of 1
    scale: torch.Tensor  # (matrices, panels, ceil(rows / height))
    height: int  # rows that share a scale: 1 or 128
    panel_major: bool = True  # whether memory runs panel by panel, or else matrix by matrix and row by row


def empty_panels(like: torch.Tensor, matrices: int, rows: int, length: int, height: int) -> Panels:
    """Panels stored one after another, so that every tile a kernel moves is one run of memory."""
    panels = ceil_div(length, BLOCK)
    data = like.new_empty((panels, matrices, rows, BLOCK), dtype=E4M3)
    scale = like.new_empty((panels, matrices, ceil_div(rows, height)), dtype=torch.float32)
    return Panels(data.transpose(0, 1), scale.transpose(0, 1), height)


def as_panels(data: torch.Tensor, scale: torch.Tensor, height: int) -> Panels:
    """(matrices, rows, length) elements as panels: a view if they are contiguous whole blocks, else a copy."""
    if padding := -data.shape[2] % BLOCK:
        data = torch.nn.functional.pad(data.view(torch.uint8), (0, padding)).view(E4M3)
    panels = data.contiguous().unflatten(2, (data.shape[2] // BLOCK, BLOCK))
    return Panels(panels.transpose(1, 2), scale.mT, height, panel_major=False)
