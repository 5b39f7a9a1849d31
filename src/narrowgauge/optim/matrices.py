"""The logical matrices in a parameter, and the size of their steps."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

# From a logical matrix's outputs and inputs to the factor on its learning rate.
SCALES: dict[str, Callable[[int, int], float]] = {
    "original": lambda m, n: math.sqrt(max(1, m / n)),
    "match_rms_adamw": lambda m, n: 0.2 * math.sqrt(max(m, n)),
    "spectral": lambda m, n: math.sqrt(max(m, n)),
    "shape_scaling": lambda m, n: math.sqrt(max(1, m / n)),
    "unit_rms_norm": lambda m, n: math.sqrt(m / n),
    "spectral_unclamped": lambda m, n: math.sqrt(m / n),
}
# torch's names for the scales that it also has.
TORCH_NAMES = {"shape_scaling": "original", "unit_rms_norm": "spectral_unclamped"}


def as_stack(tensor: Tensor, group: Mapping[str, Any]) -> Tensor:
    """A view of shape (matrices, outputs, inputs)."""
    stack = tensor if tensor.dim() == 3 else tensor[None]
    return stack.mT if group["transposed"] else stack


def logical_outputs(outputs: int, group: Mapping[str, Any]) -> list[range]:
    """Those of each matrix that a fused weight holds."""
    sizes = _part_sizes(outputs, group["split"])
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def logical_stacks(tensor: Tensor, group: Mapping[str, Any]) -> Sequence[Tensor]:
    """Views of shape (matrices, outputs, inputs)."""
    stack, split = as_stack(tensor, group), group["split"]
    return [stack] if split == 1 else stack.split_with_sizes(_part_sizes(stack.shape[1], split), dim=1)


def _part_sizes(outputs: int, split: int | Sequence[int]) -> Sequence[int]:
    return [outputs // split] * split if isinstance(split, int) else split


def step_scale(outputs: int, inputs: int, group: Mapping[str, Any]) -> float:
    scale = SCALES[group["adjust_lr_fn"] or "original"]
    return scale(outputs, max(inputs, 1)) * float(group["extra_scale_factor"])


def check_split(name: str, parameter: Tensor, group: Mapping[str, Any]) -> None:
    split, outputs = group["split"], parameter.shape[-1 if group["transposed"] else -2]
    sizes = split if isinstance(split, tuple | list) else [split]
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(
            f"split must be a number of equal parts, or a sequence of their sizes; got {split!r}"
        )
    if outputs % split if isinstance(split, int) else sum(split) != outputs:
        raise ValueError(f"split={split} does not divide the {outputs} outputs of {name}")
