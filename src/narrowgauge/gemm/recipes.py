"""What a recipe is, and the ones there are."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.gemm import recipe_bf16, recipe_fp8


class Recipe(Protocol):
    """A module that says in which formats the three products of a step run."""

    @property
    def INPUT_DTYPE(self) -> torch.dtype | None:
        """If set, x and w are converted to it beforehand, and they are what `backward` gets as `kept`."""

    def empty_kept(self, x: Tensor, w: Tensor, blocks: RowBlocks, keep_x: bool, keep_w: bool) -> list[Tensor]:
        """Buffers for the copies that backward needs: of x for w's gradient, and of w for x's."""

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        blocks: RowBlocks,
        dtype: torch.dtype,
        out: Tensor,
        kept: Sequence[Tensor],
        backend: str,
    ) -> None:
        """Fill `out` and `kept`, as if x and w had first been rounded to `dtype`."""

    def backward(
        self,
        grad: Tensor,
        blocks: RowBlocks,
        kept: Sequence[Tensor],
        dx: Tensor | None,
        dw: Tensor | None,
        backend: str,
    ) -> None:
        """Fill the gradients that are given. There is at least one."""


RECIPES: dict[str, Recipe] = {"bf16": recipe_bf16, "fp8": recipe_fp8}
