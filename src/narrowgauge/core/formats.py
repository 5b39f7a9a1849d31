"""The number formats: how many elements share a scale, and the rules that may choose it."""

from typing import NamedTuple

import torch

BLOCK = 128
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0


class Format(NamedTuple):
    """One scale covers `length` elements along the cast dimension, by `height` across it."""

    height: int
    length: int
    rules: tuple[str, ...]  # the default comes first


FP8_RULES = ("torchao", "deepgemm", "ue8m0", "divide")
FORMATS = {
    "fp8_1x128": Format(1, BLOCK, FP8_RULES),
    "fp8_128x128": Format(BLOCK, BLOCK, FP8_RULES),
}


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def round_up(size: int, block: int) -> int:
    return ceil_div(size, block) * block
