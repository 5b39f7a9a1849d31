"""Which recipe runs when a user names one. It depends on shapes and formats alone."""

from collections.abc import Sequence

import torch

from narrowgauge.gemm import blackwell
from narrowgauge.gemm.weights import Weight
from narrowgauge.quant.frozen import NATIVE, Frozen
from narrowgauge.quant.recipe import FEW_ROWS, IN_BF16, RECIPES, UNFOLDED_MXFP4, UNFOLDED_MXFP8

# Mean rows in a group. Up to the first, a GEMM only waits for its weights. From the second, and for weights
# whose sides are at least the third, FP8's tensor cores pay for its casts.
MOST_FEW_ROWS, LEAST_FP8_ROWS, LEAST_FP8_SIDE = 8, 512, 512


def for_layer(name: str, device: torch.device, backend: str) -> str:
    """A layer spends memory on speed: it keeps NVFP4's values, where `grouped_mm` keeps the codes."""
    is_native = name == "nvfp4" and blackwell.is_available(device, backend)
    return name if is_native else IN_BF16.get(name, name)


def resolve_recipe(name: str, exact: bool, weights: Sequence[Weight], rows: int | None, backend: str) -> str:
    """The key in RECIPES for one of NAMES. `rows` is None across ranks, which must all choose alike."""
    frozen = [weight for weight in weights if isinstance(weight, Frozen)]
    if name == "auto":
        groups, side = weights[0].shape[0], min(size for weight in weights for size in weight.shape[1:])
        if rows is not None and rows <= MOST_FEW_ROWS * groups:
            return FEW_ROWS
        pays = side >= LEAST_FP8_SIDE and (rows is None or rows >= LEAST_FP8_ROWS * groups)
        name = "fp8" if frozen or pays else "bf16"
    if RECIPES[name].has_fp4_weights and any(weight.master is not None for weight in frozen):
        raise ValueError(
            f"the recipe {name!r} rounds the weights themselves, so it cannot take gather_experts_in_fp8's"
        )
    if name == "mxfp4" and exact:
        return UNFOLDED_MXFP4
    if name == "fp8" and exact and any(weight.format != NATIVE for weight in frozen):
        return "bf16"
    unfolded = name == "mxfp8" and (exact or blackwell.is_available(weights[0].device, backend))
    return UNFOLDED_MXFP8 if unfolded else name
