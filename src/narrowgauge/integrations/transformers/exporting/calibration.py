"""The largest magnitude that reaches each narrow weight, from which NVFP4's static scales follow.

All of a layer's experts share one, as they do in servers, so an expert that no token chose has one too.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.core.errors import printable
from narrowgauge.core.formats import NVFP4_ZERO_AMAX
from narrowgauge.integrations.fsdp.sharding import reshard
from narrowgauge.integrations.transformers.exporting.weights import FoundWeights


def measure(wrapped: nn.Module, found: FoundWeights, batches: Iterable[Any]) -> dict[str, Tensor]:
    narrow = [weight for layer in found.layers for weight in layer if weight.is_narrow]
    seen: dict[str, list[Tensor]] = {weight.name: [] for weight in narrow}

    def observe(name: str, x: Tensor) -> None:
        seen[name].append(x.abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32))

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in wrapped.modules():
            stack.callback(setattr, module, "training", module.training)
        wrapped.eval()
        for weight in narrow:
            own, observer = weight.name.rpartition(".")[2], functools.partial(observe, weight.name)
            if len(weight.shape) == 2:
                hook = weight.module.register_forward_pre_hook(lambda _, args, see=observer: see(args[0]))
                stack.enter_context(hook)
            else:
                vars(weight.module).setdefault("_narrowgauge_observers", {})[own] = observer
                stack.callback(vars(weight.module).pop, "_narrowgauge_observers", None)
        for batch in batches:
            given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
            wrapped(**{k: v.to(found.model.device) if isinstance(v, Tensor) else v for k, v in given.items()})

    ranks: list[Any] = [{name: torch.stack(each).max().cpu() for name, each in seen.items() if each}]
    if found.is_sharded:
        mine, ranks = ranks[0], [None] * dist.get_world_size()
        dist.all_gather_object(ranks, mine)
        reshard(wrapped)
    ranges = {}
    for name in seen:
        if not (values := [each[name] for each in ranks if name in each]):
            raise ValueError(
                f"no batch of the calibration reached {printable(name)}. It needs at least one batch, and a "
                "model that has been through enable or load."
            )
        ranges[name] = torch.stack(values).max().clamp(min=NVFP4_ZERO_AMAX)
        if not ranges[name].isfinite():
            raise ValueError(f"the calibration sent a NaN or an infinity to {printable(name)}")
    return ranges
