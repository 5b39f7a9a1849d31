"""Measuring how evenly a router loads its experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.errors import check_device, check_tensor
from narrowgauge.moe.routing import check_top_k


def load_balancing_loss(
    router_logits: Tensor | Sequence[Tensor],
    top_k: int,
    attention_mask: Tensor | None = None,
    *,
    per_layer: bool = False,
) -> Tensor:
    """The Switch Transformer loss, by default over the tokens of all layers together, as in transformers.

    It is `E * sum(f * P)`: f is the share of tokens with an expert among their top k, and P the expert's mean
    softmax probability. So an even load gives `top_k`. The result is float32, and zero without tokens.

    Args:
        router_logits: (..., E), or one such tensor for each layer.
        top_k: The experts that a token goes to.
        attention_mask: One value for each of a layer's tokens, in any shape; 0 leaves the token out.
        per_layer: Take the mean of the layers' own losses. Together, layers that each collapse onto other
            experts look balanced. A single tensor is one layer.
    """
    layers: list[Any] = list(router_logits) if isinstance(router_logits, tuple | list) else [router_logits]
    _check(layers, top_k, attention_mask)
    if per_layer:
        return torch.stack([_pooled_loss([layer], top_k, attention_mask) for layer in layers]).mean()
    return _pooled_loss(layers, top_k, attention_mask)


def _pooled_loss(layers: list[Tensor], top_k: int, attention_mask: Tensor | None) -> Tensor:
    experts = layers[0].shape[-1]
    logits = torch.cat([layer.reshape(-1, experts) for layer in layers]).float()
    if attention_mask is None:
        weight = logits.new_ones((logits.shape[0], 1))
    else:
        weight = attention_mask.float().reshape(-1, 1)
        weight = weight.repeat(logits.shape[0] // max(weight.shape[0], 1), 1)
        # Padding may hold NaN, which a weight of zero would not remove.
        logits = logits.masked_fill(weight == 0, 0)
    probabilities = logits.softmax(dim=1)
    chosen = torch.zeros_like(logits).scatter(1, logits.detach().topk(top_k, dim=1).indices, 1.0)
    share = weight / weight.sum().clamp(min=torch.finfo(torch.float32).tiny)
    return experts * ((chosen * share).sum(0) * (probabilities * share).sum(0)).sum()


def count_tokens(expert_ids: Tensor, experts: int) -> Tensor:
    """Unlike `bincount`, this does not wait for the device."""
    ids = expert_ids.flatten()
    return ids.new_zeros(experts).scatter_add(0, ids, torch.ones_like(ids))


def _check(layers: list[Tensor], top_k: int, mask: Tensor | None) -> None:
    if not layers:
        raise ValueError("router_logits must hold at least one layer; got none")
    for layer in layers:
        check_tensor("router_logits", layer)
        check_device("router_logits", layer, layers[0].device)
        if layer.dim() == 0 or layer.shape[-1] != layers[0].shape[-1]:
            shapes = ", ".join(str(tuple(layer.shape)) for layer in layers)
            raise ValueError(
                f"router_logits must have shape (..., E), with one E for all layers; got {shapes}"
            )
    experts = layers[0].shape[-1]
    check_top_k(top_k, experts)
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor; got {type(mask).__name__}")
    check_device("attention_mask", mask, layers[0].device)
    for layer in layers:
        if layer.numel() != mask.numel() * experts:
            raise ValueError(
                f"attention_mask must have a value for each of a layer's {layer.numel() // experts} tokens; "
                f"got shape {tuple(mask.shape)}"
            )
