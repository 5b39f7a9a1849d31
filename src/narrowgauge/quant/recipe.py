"""A recipe is data: the formats of the operands of a linear layer's three GEMMs.

    GEMM    computes        left operand    right operand
    fprop   y  = x @ w.T    x, rowwise      w, rowwise
    dgrad   dx = dy @ w     dy, rowwise     w, colwise
    wgrad   dw = dy.T @ x   dy, colwise     x, colwise

Rowwise blocks run along a tensor's last dimension, and colwise ones along its rows.
"""

from typing import NamedTuple

from narrowgauge.core.operand import BF16


class Formats(NamedTuple):
    """Of one tensor's two operands."""

    rowwise: str
    colwise: str | None = None  # None if the rowwise operand is read transposed
    # NVFP4's second scale follows each row, so that no token's rounding depends on another token.
    scales_rows: bool = False

    @property
    def is_blockwise(self) -> bool:
        return self.rowwise.startswith("fp8")


class Recipe(NamedTuple):
    x: Formats
    w: Formats
    dy: Formats
    rule: str  # which chooses the scales
    wire: str | None  # on which tokens travel to another rank's experts
    streams: bool = False  # fprop reads the weights as they are stored, with the kernel for few rows

    @property
    def is_bf16(self) -> bool:
        return self.x.rowwise == BF16


# 128x128 blocks on x's transpose make wgrad the same kernel as the other two.
_BLOCKWISE = (
    Formats("fp8_1x128", "fp8_128x128"),
    Formats("fp8_128x128", "fp8_128x128"),
    Formats("fp8_1x128", "fp8_1x128"),
)
_MXFP8 = Formats("mxfp8", "mxfp8")
UNFOLDED_MXFP8, FEW_ROWS = "unfolded mxfp8", "bf16 for few rows"

NAMES = ("bf16", "fp8", "mxfp8", "nvfp4", "auto")
RECIPES = {
    "bf16": Recipe(Formats(BF16), Formats(BF16), Formats(BF16), rule="", wire=None),
    FEW_ROWS: Recipe(Formats(BF16), Formats(BF16), Formats(BF16), rule="", wire=None, streams=True),
    "fp8": Recipe(*_BLOCKWISE, rule="torchao", wire="fp8"),
    "mxfp8": Recipe(*_BLOCKWISE, rule="mxfp8", wire="mxfp8"),
    UNFOLDED_MXFP8: Recipe(_MXFP8, _MXFP8, _MXFP8, rule="rceil", wire="mxfp8"),
    # Straight through: dy meets the very values that fprop saw.
    "nvfp4": Recipe(
        Formats("nvfp4", scales_rows=True), Formats("nvfp4"), Formats(BF16), rule="mslk", wire="mxfp8"
    ),
}
