"""Sorting a model's parameters into the groups of a Muon optimizer."""

import collections
from typing import Any

from torch import Tensor, nn

_ROUTERS = ("router", "gate", "shared_expert_gate")
_HEADS = ("lm_head", "output", "head", "score", "classifier")
_GATE_AND_UP = ("gate_up", "gate_up_proj", "shared_gate_up")
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd)


def param_groups(model: nn.Module, **adamw_options: Any) -> list[dict[str, Any]]:
    """Groups for `Muon`, of the named parameters that need gradients.

    AdamW gets embeddings, output heads, routers, convolutions and, without weight decay, norms and biases.
    Muon gets the other matrices and stacks, with fused gate/up and QKV weights split. It goes by the usual
    names, so check each group's names for a model of your own.

    Args:
        adamw_options: Options of the AdamW groups, such as `lr` and `betas`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    options: dict[Tensor, tuple[tuple[str, Any], ...]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # Of a tied weight's uses, any that needs AdamW decides.
        if ("algorithm", "adamw") not in options.get(parameter, ()):
            options[parameter] = tuple(_options(model, name.split("."), parameter).items())
    groups = collections.defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[options[parameter]].append((name, parameter))
    return [
        {"params": parameters, **(adamw_options if ("algorithm", "adamw") in own else {}), **dict(own)}
        for own, parameters in groups.items()
    ]


def _options(model: nn.Module, path: list[str], parameter: Tensor) -> dict[str, Any]:
    owner = model.get_submodule(".".join(path[:-1]))
    if parameter.dim() < 2 or path[-1].endswith("bias") or "Norm" in type(owner).__name__:
        return {"algorithm": "adamw", "weight_decay": 0.0}
    name = path[-2] if path[-1] == "weight" and len(path) > 1 else path[-1]
    is_head = name in _HEADS and len(path) <= 2
    is_router = name in _ROUTERS and parameter.dim() == 2
    if is_head or is_router or isinstance(owner, _NOT_MATRICES) or "embed" in name or parameter.dim() > 3:
        return {"algorithm": "adamw"}
    transposed = bool(getattr(owner, "is_transposed", False)) or type(owner).__name__ == "Conv1D"
    split: int | tuple[int, ...] = 1
    if name in _GATE_AND_UP and getattr(owner, "is_concatenated", True):
        split = 2
    elif name == "qkv_proj" and len(path) > 1:
        split = _split_qkv(model.get_submodule(".".join(path[:-2])), parameter.shape[-2])
    return {"split": split, "transposed": transposed}


def _split_qkv(attention: nn.Module, outputs: int) -> int | tuple[int, ...]:
    """All queries, then all keys, then all values, as in Phi-3. Other layouts are left whole."""
    config, width = getattr(attention, "config", None), getattr(attention, "head_dim", 0)
    queries, keys = (
        getattr(config, name, 0) * width for name in ("num_attention_heads", "num_key_value_heads")
    )
    return (queries, keys, keys) if keys and queries + 2 * keys == outputs else 1
