"""The recipes for which the whole layer is one fused operation, and what each must supply."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from narrowgauge.moe.kernels import Hidden
from narrowgauge.moe.recipes import bf16
from narrowgauge.moe.recipes.fp8 import Fp8Recipe
from narrowgauge.moe.recipes.step import Gradients, Step


class FusedRecipe(Protocol):
    """A projection's weights come in parts of shape (E, N, K): gate and up as one or two, and down as one."""

    @property
    def JOINED_MULTIPLE(self) -> int:
        """Gate and up can be one part only if I is a multiple of this."""

    @property
    def NATIVE_DTYPE(self) -> torch.dtype | None:
        """Weights of this dtype are their own casts."""

    @property
    def TENSORS_PER_CAST(self) -> int:
        """For one part."""

    def empty_kept(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Buffers like the backward casts of these weights."""

    def empty_inputs(self, x: Tensor, rows: int) -> list[Tensor]:
        """Buffers like the rows that go into the experts."""

    def cast_weights(
        self, parts: Sequence[Tensor], dtype: torch.dtype, backend: str, *, forward: bool, backward: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The operands of the forward and backward products, from one read, as if rounded to `dtype`."""

    def forward(
        self, step: Step, gate_up: Sequence[Tensor], down: Sequence[Tensor], hidden: Hidden, rows: Tensor
    ) -> list[Tensor]:
        """From cast weights, fill `hidden`, and `rows` with each row's weighted output.

        Returns the rows that went in, if the traffic keeps them.
        """

    def backward(
        self,
        step: Step,
        inputs: Sequence[Tensor],
        gate_up: Sequence[Tensor],
        down: Sequence[Tensor],
        hidden: Hidden,
        gradients: Gradients,
    ) -> Tensor:
        """From cast weights, fill the gradients that are given. Returns that of the rows' weights.

        `inputs` are what `forward` returned, or else x.
        """


FUSED_RECIPES: dict[str, FusedRecipe] = {
    "bf16": bf16,
    "fp8": Fp8Recipe("torchao"),
    "mxfp8": Fp8Recipe("mxfp8"),
}
