"""The form in which casts hand FP8 matrices to GEMMs."""

from typing import NamedTuple

import torch

from narrowgauge.core.formats import BLOCK, E4M3, ceil_div


class Panels(NamedTuple):
    """A stack of FP8 matrices, cut along the cast dimension into zero-padded panels of 128 elements.

    A panel is one step of a GEMM's main loop, and the extent of one scale.
    """

    data: torch.Tensor  # (panels, matrices, rows, 128)
    scale: torch.Tensor  # (panels, matrices, ceil(rows / height))
    height: int  # rows that share a scale: 1 or 128
    panel_major: bool = True  # dense in the order above, or else in the order (matrices, rows, panels)

    def split(self, parts: int) -> list["Panels"]:
        """Equal runs of panels. So operands are joined along the summed dimension without a copy."""
        pairs = zip(self.data.tensor_split(parts), self.scale.tensor_split(parts), strict=True)
        return [self._replace(data=data, scale=scale) for data, scale in pairs]


def empty_panels(like: torch.Tensor, matrices: int, rows: int, length: int, height: int) -> Panels:
    """Panels stored one after another, so that every tile a kernel moves is one run of memory."""
    panels = ceil_div(length, BLOCK)
    data = like.new_empty((panels, matrices, rows, BLOCK), dtype=E4M3)
    return Panels(
        data, like.new_empty((panels, matrices, ceil_div(rows, height)), dtype=torch.float32), height
    )


def as_tensors(panels: Panels) -> list[torch.Tensor]:
    """For an op to return. As bytes, since torch's tooling tries to sum any floating-point output."""
    return [panels.data.view(torch.uint8), panels.scale]


def squares(data: torch.Tensor, scale: torch.Tensor) -> Panels:
    """The inverse of `as_tensors`, for square blocks."""
    return Panels(data.view(E4M3), scale, BLOCK)


def by_rows(data: torch.Tensor, scale: torch.Tensor) -> Panels:
    """The same, with a scale for each row."""
    return Panels(data.view(E4M3), scale, 1)


def as_panels(data: torch.Tensor, scale: torch.Tensor, height: int) -> Panels:
    """(matrices, rows, length) elements as panels: a view if they are dense, aligned blocks, else a copy."""
    matrices, rows, length = data.shape
    panels = ceil_div(length, BLOCK)
    if length % BLOCK or not data.is_contiguous() or data.data_ptr() % 16:
        padded = data.new_zeros((matrices, rows, panels * BLOCK))
        padded[..., :length] = data
        data = padded
    data = data.view(matrices, rows, panels, BLOCK)
    return Panels(data.permute(2, 0, 1, 3), scale.permute(2, 0, 1), height, panel_major=False)
