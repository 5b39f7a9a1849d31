"""What a recipe is, and the ones there are."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.gemm import blackwell
from narrowgauge.gemm.recipes import bf16, mxfp8, nvfp4
from narrowgauge.gemm.recipes.fp8 import Fp8Recipe


class Recipe(Protocol):
    """Says in which formats the three products of a step run."""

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


NAMES = ("bf16", "fp8", "mxfp8", "nvfp4")
_UNFOLDED_MXFP8 = "unfolded mxfp8"
RECIPES: dict[str, Recipe] = {
    "bf16": bf16,
    "fp8": Fp8Recipe("torchao"),
    "mxfp8": Fp8Recipe("mxfp8"),
    _UNFOLDED_MXFP8: mxfp8,
    "nvfp4": nvfp4,
}


def resolve_recipe(name: str, exact: bool, device: torch.device, backend: str) -> str:
    """The key in RECIPES of what runs when a user asks for one of NAMES."""
    unfolded = name == "mxfp8" and (exact or blackwell.is_available(device, backend))
    return _UNFOLDED_MXFP8 if unfolded else name
