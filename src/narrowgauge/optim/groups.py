"""Sorting a model's parameters into the groups of a Muon optimizer."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

_ROUTERS = {"router", "gate", "shared_expert_gate"}
_HEADS = {"output", "head", "score", "classifier"}
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_VECTOR_ENDINGS = ("bias", "bias_table", "A_log")
_GATE_AND_UP = ("gate_up", "gate_up_proj", "shared_gate_up")
_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd)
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
    names, so check each group's names for a model of your own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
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
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # Of a tied weight's uses, any that needs AdamW decides.
        if not _is_for_adamw(options.get(parameter, {})):
            options[parameter] = _options(model, name.split("."), parameter)
    return options


def _options(model: nn.Module, path: list[str], parameter: Tensor) -> dict[str, Any]:
    owner = model.get_submodule(".".join(path[:-1]))
    names = [name for name in path if name not in _WRAPPERS and name != "weight"] or path
    is_vector = sum(size > 1 for size in parameter.shape) < 2
    if is_vector or names[-1].endswith(_VECTOR_ENDINGS) or "Norm" in type(owner).__name__:
        return {"algorithm": "adamw", "weight_decay": 0.0}
    is_head = "lm_head" in names or (names[0] in _HEADS and len(names) <= 2)
    is_router = parameter.dim() == 2 and not _ROUTERS.isdisjoint(names[-2:])
    is_no_matrix = isinstance(owner, _NOT_MATRICES) or "embed" in names[-1] or parameter.dim() > 3
    if is_head or is_router or is_no_matrix:
        return {"algorithm": "adamw"}
    transposed = bool(getattr(owner, "is_transposed", False)) or type(owner).__name__ in _TRANSPOSED
    inputs, outputs = parameter.shape[-2:] if transposed else parameter.shape[-2:][::-1]
    split: int | tuple[int, ...] = 1
    if names[-1] in _GATE_AND_UP and getattr(owner, "is_concatenated", True):
        split = 2
    elif names[-1] == "c_attn" and outputs == 3 * inputs:
        split = 3
    elif names[-1] == "qkv_proj":
        split = _split_qkv(model.get_submodule(".".join(path[: path.index("qkv_proj")])), outputs)
    return {"split": split, "transposed": transposed}


def _split_qkv(attention: nn.Module, outputs: int) -> int | tuple[int, ...]:
    """All queries, then all keys, then all values, as in Phi-3. Other layouts are left whole."""
    config, width = getattr(attention, "config", None), getattr(attention, "head_dim", 0)
    queries, keys = (
        getattr(config, name, 0) * width for name in ("num_attention_heads", "num_key_value_heads")
    )
    return (queries, keys, keys) if keys and queries + 2 * keys == outputs else 1
