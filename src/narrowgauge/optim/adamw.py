"""AdamW's hyperparameters, and its step for the AdamW groups of a Muon optimizer."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from narrowgauge.core.errors import check_number
from narrowgauge.optim.sharded.shards import local, local_gradient

DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Hyperparameters(NamedTuple):
    step: float | Tensor
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def check_betas(betas: object) -> None:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be two numbers; got {betas!r}")
    for beta in betas:
        check_number("each of betas", beta)
        if not 0 <= beta < 1:
            raise ValueError(f"betas must be two numbers, each at least 0 and below 1; got {beta}")


def step_adamw(
    parameters: list[Tensor], group: Mapping[str, Any], states: MutableMapping[Tensor, Any]
) -> None:
    """Through torch's fused kernel, and with torch's state."""
    for parameter in parameters:
        state = states[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in _MOMENTS})
        # Loading leaves the count wherever it was saved.
        state["step"] = state["step"].to(parameter.device, torch.float32)
    first, second, steps = (
        [local(states[parameter][name]) for parameter in parameters] for name in (*_MOMENTS, "step")
    )
    weights, gradients = list(map(local, parameters)), list(map(local_gradient, parameters))
    # The fused kernel walks memory, so it needs one dense layout for all four tensors.
    is_dense = all(tensor.is_contiguous() for tensor in (*weights, *gradients, *first, *second))
    adamw(
        weights,
        gradients,
        first,
        second,
        [],
        steps,
        fused=is_dense,
        capturable=parameters[0].is_cuda,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )
