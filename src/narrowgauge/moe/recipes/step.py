"""What a fused recipe is handed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks


class Step(NamedTuple):
    """The tokens and where they go."""

    x: Tensor
    row_weights: Tensor
    token_of_row: Tensor
    row_of_slot: Tensor
    blocks: RowBlocks
    backend: str

    def empty_rows(self, width: int) -> Tensor:
        """Values between products are bfloat16 whatever x is: float16 would lose small gradients."""
        return self.x.new_empty((self.blocks.rows, width), dtype=torch.bfloat16)


class Gradients(NamedTuple):
    """Dense. Those that are not wanted are absent."""

    x: Tensor | None
    gate_up: Sequence[Tensor]  # for each part
    down: Tensor | None
