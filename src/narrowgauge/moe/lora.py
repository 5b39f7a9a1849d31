"""Low-rank adapters on the experts' projections: their checks, and the two that the layer takes."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.core.errors import Shaped, check_choice, check_device, check_shape, check_tensor
from narrowgauge.gemm import grouped_mm
from narrowgauge.moe.parallel.ops import sum_gradient
from narrowgauge.runtime.tracing import autocast_dtype

PROJECTIONS = ("gate", "up", "down")
# (A, B) by projection. Each is a stack with a matrix for each expert, or one matrix that all share.
Adapters = Mapping[str, tuple[Tensor, Tensor]]


class Factors(NamedTuple):
    """Stacks: A is (E, r, inputs) and B is (E, outputs, r)."""

    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None


NO_FACTORS = Factors()


def check_adapters(lora: Adapters, down: Shaped, *, outputs: int) -> None:
    """`outputs` are gate_up's."""
    if not isinstance(lora, Mapping):
        raise TypeError(f"lora must map projections to (A, B) pairs; got {type(lora).__name__}")
    experts, hidden, width = down.shape
    is_gated = outputs == 2 * width
    if not is_gated and outputs != width and lora.keys() & {"gate", "up"}:
        raise ValueError(f"adapters on gate or up need a gate_up with I={width} or 2I outputs; got {outputs}")
    for name, pair in lora.items():
        check_choice("each key of lora", name, (*PROJECTIONS[not is_gated :], "gate_up"))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"lora[{name!r}] must be an (A, B) pair; got {type(pair).__name__}")
        columns, rows = ({"I": width}, {"H": hidden}) if name == "down" else ({"H": hidden}, {"I": width})
        if name == "gate_up" and outputs != width:
            rows = {"2I" if is_gated else "N": outputs}
        _check_factor(f"A of lora[{name!r}]", pair[0], experts, down.device, {"r": None, **columns})
        _check_factor(f"B of lora[{name!r}]", pair[1], experts, down.device, {**rows, "r": pair[0].shape[-2]})


def with_summed_gradients(lora: Adapters, group: ProcessGroup) -> Adapters:
    """Each rank's experts see only some of the tokens that a shared factor serves."""

    def summed(factor: Tensor) -> Tensor:
        return sum_gradient(factor, group) if factor.dim() == 2 else factor

    return {name: (summed(lora[name][0]), summed(lora[name][1])) for name in sorted(lora)}


def join(lora: Adapters, experts: int, outputs: int, interleaved: bool) -> Factors:
    """Adapters on gate and on up become one on gate_up, of their summed rank."""
    stacks = {
        name: [factor if factor.dim() == 3 else factor.expand(experts, -1, -1) for factor in pair]
        for name, pair in lora.items()
    }
    down = stacks.pop("down", (None, None))
    if not stacks.keys() & {"gate", "up"}:
        return Factors(*stacks.get("gate_up", (None, None)), *down)
    a, b = ([stacks[name][side] for name in sorted(stacks)] for side in (0, 1))
    # Autocast refuses to join tensors in the other 16-bit dtype.
    with torch.autocast(a[0].device.type, enabled=False) if autocast_dtype(a[0].device) else nullcontext():
        for index, name in enumerate(sorted(stacks)):
            if b[index].shape[1] != outputs:
                halves = [b[index], torch.zeros_like(b[index])][:: 1 if name == "gate" else -1]
                b[index] = torch.stack(halves, 2 if interleaved else 1).flatten(1, 2)
        return Factors(torch.cat(a, 1), torch.cat(b, 2), *down)


def add_adapter(
    base: Tensor, rows: Tensor, offs: Tensor, a: Tensor | None, b: Tensor | None, scale: float
) -> Tensor:
    """As separate operations. The GEMMs are in bfloat16 whatever the recipe: a rank is too thin for less."""
    if a is None or b is None:
        return base
    thin = grouped_mm(rows, a.to(rows.dtype).mT, offs, recipe="bf16")
    return torch.add(base, grouped_mm(thin, b.to(rows.dtype).mT, offs, recipe="bf16"), alpha=scale)


def _check_factor(
    name: str, factor: Tensor, experts: int, device: torch.device, sizes: dict[str, int | None]
) -> None:
    check_tensor(name, factor)
    check_device(name, factor, device)
    check_shape(name, factor, **({} if factor.dim() == 2 else {"E": experts}), **sizes)
