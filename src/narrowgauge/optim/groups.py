"""Sorting a model's parameters into the groups of a Muon optimizer."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from narrowgauge.optim.wrappers import Site, check_not_flattened, sites

_ROUTERS = {"router", "gate", "shared_expert_gate"}
_HEADS = {"output", "head", "score", "classifier"}
_VECTOR_ENDINGS = ("bias", "bias_table", "A_log")
_GATE_AND_UP = ("gate_up", "gate_up_proj", "shared_gate_up")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, *_CONVOLUTIONS)
# Classes of transformers that store (inputs, outputs) without saying so.
_TRANSPOSED = ("Conv1D", "Llama4TextExperts")


def param_groups(
    model: nn.Module,
    *,
    lr: float | None = None,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Groups for `Muon`, of the named parameters that need gradients. The keywords are for the AdamW groups.

    AdamW gets embeddings, output heads, routers, convolutions and, without weight decay, norms and biases.
    Muon gets the other matrices and stacks, with fused gate/up and QKV weights split. It goes by the usual
    names, so check each group's names for a model of your own. Wrappers change nothing, and an adapter
    goes to the algorithm of the weight that it adapts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    check_not_flattened(model)
    given = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    for_adamw = {name: value for name, value in given.items() if value is not None}
    options = _sort(model)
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


def _sort(model: nn.Module) -> dict[Tensor, dict[str, Any]]:
    """The options of each parameter's group."""
    options: dict[Tensor, dict[str, Any]] = {}
    for site in sites(model):
        # Of a tied weight's uses, any that needs AdamW decides.
        if not _is_for_adamw(options.get(site.parameter, {})):
            options[site.parameter] = _options(site)
    return options


def _options(site: Site) -> dict[str, Any]:
    parameter, owner = site.parameter, site.path[-1].holder
    path = [step for step in site.path if step.name != "weight"] or site.path
    names = [step.name for step in path]
    is_vector = sum(size > 1 for size in parameter.shape) < 2
    if is_vector or names[-1].endswith(_VECTOR_ENDINGS) or "Norm" in type(owner).__name__:
        return {"algorithm": "adamw", "weight_decay": 0.0}
    is_head = "lm_head" in names or any(step.in_model and step.name in _HEADS for step in path[-2:])
    is_router = parameter.dim() == 2 and not _ROUTERS.isdisjoint(names[-2:])
    is_no_matrix = isinstance(owner, _NOT_MATRICES) or "embed" in names[-1] or parameter.dim() > 3
    if is_head or is_router or is_no_matrix:
        return {"algorithm": "adamw"}
    if site.is_adapter:
        return {"split": 1, "transposed": False}
    # FSDP2 and parametrizations replace a module's class with a subclass.
    classes = {each.__name__ for each in type(owner).__mro__}
    transposed = bool(getattr(owner, "is_transposed", False)) or not classes.isdisjoint(_TRANSPOSED)
    inputs, outputs = parameter.shape[-2:] if transposed else parameter.shape[-2:][::-1]
    split: int | tuple[int, ...] = 1
    if names[-1] in _GATE_AND_UP and getattr(owner, "is_concatenated", True):
        split = 2
    elif names[-1] == "c_attn" and outputs == 3 * inputs:
        split = 3
    elif names[-1] == "qkv_proj":
        split = _split_qkv(path[-1].holder, outputs)
    return {"split": split, "transposed": transposed}


def _split_qkv(attention: nn.Module, outputs: int) -> int | tuple[int, ...]:
    """All queries, then all keys, then all values, as in Phi-3. Other layouts are left whole."""
    config, width = getattr(attention, "config", None), getattr(attention, "head_dim", 0)
    queries, keys = (
        getattr(config, name, 0) * width for name in ("num_attention_heads", "num_key_value_heads")
    )
    return (queries, keys, keys) if keys and queries + 2 * keys == outputs else 1
