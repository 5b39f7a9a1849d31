"""What a fused recipe is handed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.moe.traffic import Traffic


class Step(NamedTuple):
    """What travels to the experts, which in backward is the output's gradient, and how."""

    tokens: Tensor
    row_weights: Tensor
    traffic: Traffic
    blocks: RowBlocks
    backend: str

    def empty_rows(self, width: int) -> Tensor:
        """Values between products are bfloat16 whatever x is: float16 would lose small gradients."""
        return self.tokens.new_empty((self.blocks.rows, width), dtype=torch.bfloat16)


class Gradients(NamedTuple):
    """Dense. Those that are not wanted are absent."""

    x: Tensor | None
    gate_up: Sequence[Tensor]  # for each part
    down: Tensor | None

    def given(self) -> list[Tensor]:
        return [tensor for tensor in (self.x, *self.gate_up, self.down) if tensor is not None]
