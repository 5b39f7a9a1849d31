"""The optimizer of a run, and its learning rate."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from narrowgauge.optim import Muon, param_groups
from narrowgauge.train.settings import Settings

_BETAS = (0.9, 0.95)


def build_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    decay = settings.config.weight_decay
    if settings.optimizer != "adamw":
        # Updates of AdamW's size let both optimizers use the preset's learning rate.
        return Muon(
            param_groups(model, betas=_BETAS),
            weight_decay=decay,
            adjust_lr_fn="match_rms_adamw",
            use_syrk=False if settings.optimizer == "muon_plain" else None,
        )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": decay},
        {"params": [weight for weight in weights if weight.dim() == 1], "weight_decay": 0.0},
    ]
    if isinstance(weights[0], DTensor):
        # The same kernel and state, on the local shards. Given DTensors, torch's AdamW works out and caches
        # their sharding anew for every learning rate.
        return Muon([group | {"algorithm": "adamw", "betas": _BETAS} for group in groups])
    return torch.optim.AdamW(groups, betas=_BETAS, fused=True)


def learning_rate(settings: Settings, step: int) -> float:
    """A linear rise, then a linear fall that would reach zero one step after the last. Steps count from 0."""
    warmup = max(1, round(settings.config.warmup_fraction * settings.steps))
    rise = (step + 1) / warmup
    fall = (settings.steps - step) / (settings.steps - warmup + 1)
    return settings.config.learning_rate * min(rise, fall)
