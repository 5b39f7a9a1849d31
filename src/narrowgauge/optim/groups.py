"""Sorting a model's parameters into the groups of a Muon optimizer."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from narrowgauge.optim.wrappers import Site, check_not_flattened, class_name, sites, sites_as_named
from narrowgauge.runtime.compat.distributed import WRAPPED_BY_TORCH

_ROUTERS = {"router", "gate", "shared_expert_gate"}
_HEADS = {"output", "head", "score", "classifier"}
_VECTOR_ENDINGS = ("bias", "bias_table", "A_log")
_GATE_AND_UP = ("gate_up", "gate_up_proj", "shared_gate_up")
# The last is the base of all convolutions.
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, *nn.Conv1d.__bases__)
# Classes of transformers that store (inputs, outputs) without saying so.
_TRANSPOSED = ("Conv1D", "Llama4TextExperts")


def param_groups(
    model: nn.Module,
    *,
    lr: float | None = None,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    unwrap: bool = True,
) -> list[dict[str, Any]]:
    """Groups for `Muon`, of the named parameters that need gradients.

    AdamW gets embeddings, output heads, routers, convolutions and, without weight decay, norms and biases.
    Muon gets the other matrices and stacks, with fused gate/up and QKV weights split. It goes by the usual
    names, so check each group's names for a model of your own. Wrappers change nothing, and an adapter
    goes to the algorithm of the weight that it adapts.

    Args:
        lr, betas, eps, weight_decay: For the AdamW groups.
        unwrap: False goes by the names that PEFT, parametrizations and pruning give, as earlier releases did.
            It is for resuming their runs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    check_not_flattened(model)
    given = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    for_adamw = {name: value for name, value in given.items() if value is not None}
    options = _sort(model, unwrap)
    groups: dict[Hashable, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = options[parameter]
            group = {"params": [], **(for_adamw if _is_for_adamw(own) else {}), **own}
            groups.setdefault(tuple(own.items()), group)["params"].append((name, parameter))
    return list(groups.values())


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The parameters that would go to Muon, and frozen ones like them."""
    return {parameter for parameter, own in _sort(model).items() if not _is_for_adamw(own)}


def _is_for_adamw(options: dict[str, Any]) -> bool:
    return options.get("algorithm") == "adamw"


def _sort(model: nn.Module, unwrap: bool = True) -> dict[Tensor, dict[str, Any]]:
    """The options of each parameter's group."""
    options: dict[Tensor, dict[str, Any]] = {}
    for site in sites(model) if unwrap else sites_as_named(model):
        # Of a tied weight's uses, any that needs AdamW decides.
        if not _is_for_adamw(options.get(site.parameter, {})):
            options[site.parameter] = _options(site, unwrap)
    return options


def _options(site: Site, unwrap: bool) -> dict[str, Any]:
    parameter, owner = site.parameter, site.path[-1].holder
    path = [step for step in site.path if step.name not in ("weight", *WRAPPED_BY_TORCH)] or site.path
    names = [step.name for step in path]
    is_vector = sum(size > 1 for size in parameter.shape) < 2
    if is_vector or names[-1].endswith(_VECTOR_ENDINGS) or "Norm" in type(owner).__name__:
        return {"algorithm": "adamw", "weight_decay": 0.0}
    is_head = "lm_head" in names or (names[0] in _HEADS and len(names) <= 2)
    is_router = parameter.dim() == 2 and not _ROUTERS.isdisjoint(names[-2:])
    is_no_matrix = isinstance(owner, _NOT_MATRICES) or "embed" in names[-1] or parameter.dim() > 3
    if is_head or is_router or is_no_matrix:
        return {"algorithm": "adamw"}
    if site.is_adapter:
        return {"split": 1, "transposed": False}
    kind = class_name(owner) if unwrap else type(owner).__name__
    transposed = bool(getattr(owner, "is_transposed", False)) or kind in _TRANSPOSED
    inputs, outputs = parameter.shape[-2:] if transposed else parameter.shape[-2:][::-1]
    split: int | tuple[int, ...] = 1
    if names[-1] in _GATE_AND_UP and getattr(owner, "is_concatenated", True):
        split = 2
    elif names[-1] == "c_attn" and outputs == 3 * inputs:
        split = 3
    elif names[-1] == "qkv_proj":
        split = _split_qkv(path[names.index("qkv_proj")].holder, outputs)
    return {"split": split, "transposed": transposed}


def _split_qkv(attention: nn.Module, outputs: int) -> int | tuple[int, ...]:
    """All queries, then all keys, then all values, as in Phi-3. Other layouts are left whole."""
    config, width = getattr(attention, "config", None), getattr(attention, "head_dim", 0)
    queries, keys = (
        getattr(config, name, 0) * width for name in ("num_attention_heads", "num_key_value_heads")
    )
    return (queries, keys, keys) if keys and queries + 2 * keys == outputs else 1
