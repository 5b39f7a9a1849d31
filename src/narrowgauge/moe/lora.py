"""Low-rank adapters on the experts' three projections."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.errors import check_choice, check_device, check_shape, check_tensor
from narrowgauge.gemm import grouped_mm
from narrowgauge.moe.parallel.ops import sum_gradient

PROJECTIONS = ("gate", "up", "down")
# (A, B) by projection. Each is a stack with a matrix for each expert, or one matrix that all share.
Adapters = Mapping[str, tuple[Tensor, Tensor]]


def check_adapters(lora: Adapters, down: Tensor, *, outputs: int) -> None:
    """`outputs` are gate_up's."""
    if not isinstance(lora, Mapping):
        raise TypeError(f"lora must map projections to (A, B) pairs; got {type(lora).__name__}")
    _, hidden, width = down.shape
    is_gated = outputs == 2 * width
    if not is_gated and outputs != width and lora.keys() & {"gate", "up"}:
        raise ValueError(f"adapters on gate or up need a gate_up with I={width} or 2I outputs; got {outputs}")
    for name, pair in lora.items():
        check_choice("each key of lora", name, PROJECTIONS if is_gated else PROJECTIONS[1:])
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"lora[{name!r}] must be an (A, B) pair; got {type(pair).__name__}")
        columns, rows = ({"I": width}, {"H": hidden}) if name == "down" else ({"H": hidden}, {"I": width})
        _check_factor(f"A of lora[{name!r}]", pair[0], down, {"r": None, **columns})
        _check_factor(f"B of lora[{name!r}]", pair[1], down, {**rows, "r": pair[0].shape[-2]})


def with_summed_gradients(lora: Adapters, group: Any) -> Adapters:
    """Each rank's experts see only some of the tokens that a shared factor serves."""

    def summed(factor: Tensor) -> Tensor:
        return sum_gradient(factor, group) if factor.dim() == 2 else factor

    return {name: (summed(lora[name][0]), summed(lora[name][1])) for name in PROJECTIONS if name in lora}


def add_adapter(base: Tensor, rows: Tensor, offs: Tensor, lora: Adapters, name: str, scale: float) -> Tensor:
    """The GEMMs are in bfloat16 whatever the recipe: a rank is too thin to gain from less."""
    if name not in lora:
        return base
    a, b = lora[name]
    return torch.add(base, _multiply(_multiply(rows, a, offs), b, offs), alpha=scale)


def _multiply(rows: Tensor, factor: Tensor, offs: Tensor) -> Tensor:
    stack, ends = (factor, offs) if factor.dim() == 3 else (factor[None], offs[-1:])
    return grouped_mm(rows, stack.to(rows.dtype).mT, ends, recipe="bf16")


def _check_factor(name: str, factor: Tensor, down: Tensor, sizes: dict[str, int | None]) -> None:
    check_tensor(name, factor)
    check_device(name, factor, down.device)
    check_shape(name, factor, **({} if factor.dim() == 2 else {"E": down.shape[0]}), **sizes)
