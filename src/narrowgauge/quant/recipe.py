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
    through_mxfp4: bool = False  # a weight is rounded to MXFP4 first, and its blocks are folded from that
    through_nvfp4: bool = False  # the bfloat16 operand holds NVFP4's values

    @property
    def is_bf16(self) -> bool:
        return self.rowwise == BF16 and not self.through_nvfp4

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
        """Of the tokens. The weights may still be rounded."""
        return self.x.is_bf16

    @property
    def has_fp4_weights(self) -> bool:
        return self.w.through_mxfp4 or self.w.through_nvfp4 or self.w.rowwise.endswith("fp4")


# 128x128 blocks on x's transpose make wgrad the same kernel as the other two.
_BLOCKWISE = (
    Formats("fp8_1x128", "fp8_128x128"),
    Formats("fp8_128x128", "fp8_128x128"),
    Formats("fp8_1x128", "fp8_1x128"),
)
_MXFP8 = Formats("mxfp8", "mxfp8")
_FOLDED_MXFP4 = _BLOCKWISE[1]._replace(through_mxfp4=True)
_ROUNDED = Formats(BF16, through_nvfp4=True)
UNFOLDED_MXFP8, UNFOLDED_MXFP4, FEW_ROWS = "unfolded mxfp8", "unfolded mxfp4", "bf16 for few rows"

NAMES = ("bf16", "fp8", "mxfp8", "mxfp4", "nvfp4", "nvfp4a16", "auto")
RECIPES = {
    "bf16": Recipe(Formats(BF16), Formats(BF16), Formats(BF16), rule="", wire=None),
    FEW_ROWS: Recipe(Formats(BF16), Formats(BF16), Formats(BF16), rule="", wire=None, streams=True),
    "fp8": Recipe(*_BLOCKWISE, rule="torchao", wire="fp8"),
    "mxfp8": Recipe(*_BLOCKWISE, rule="mxfp8", wire="mxfp8"),
    UNFOLDED_MXFP8: Recipe(_MXFP8, _MXFP8, _MXFP8, rule="rceil", wire="mxfp8"),
    # The rest are straight through: dy meets the very values of w that fprop saw.
    "mxfp4": Recipe(_BLOCKWISE[0], _FOLDED_MXFP4, _BLOCKWISE[2], rule="torchao", wire="fp8"),
    UNFOLDED_MXFP4: Recipe(Formats(BF16), Formats("mxfp4"), Formats(BF16), rule="rceil", wire=None),
    "nvfp4a16": Recipe(Formats(BF16), Formats("nvfp4"), Formats(BF16), rule="mslk", wire=None),
    "nvfp4": Recipe(
        Formats("nvfp4", scales_rows=True), Formats("nvfp4"), Formats(BF16), rule="mslk", wire="mxfp8"
    ),
    "nvfp4a16 in bf16": Recipe(Formats(BF16), _ROUNDED, Formats(BF16), rule="mslk", wire=None),
    "nvfp4 in bf16": Recipe(_ROUNDED, _ROUNDED, Formats(BF16), rule="mslk", wire="mxfp8"),
}
# The same values without their codes, which tensor cores before Blackwell's would only have to decode.
IN_BF16 = {name: f"{name} in bf16" for name in ("nvfp4", "nvfp4a16")}
