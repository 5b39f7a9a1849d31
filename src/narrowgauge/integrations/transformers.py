"""Run the experts of a transformers model through narrowgauge.

import narrowgauge.integrations.transformers

model.set_experts_implementation("narrowgauge")  # FP8; "narrowgauge_mxfp8" and so on for the others
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.activations import SiLUActivation
from transformers.integrations.moe import (
    ALL_EXPERTS_FUNCTIONS,
    _default_apply_gate,
    use_experts_implementation,
)

from narrowgauge import moe
from narrowgauge.core.errors import check_integer
from narrowgauge.gemm import RECIPES
from narrowgauge.runtime.tracing import autocast_dtype

__all__ = ["split_experts"]

# The name that transformers knows each recipe by.
IMPLEMENTATIONS = {
    recipe: "narrowgauge" if recipe == "fp8" else f"narrowgauge_{recipe}" for recipe in RECIPES
}
_SWIGLU_WEIGHTS = ("gate_up_proj", "down_proj")
_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
# The decorator stores each of its keywords on the module. At its default, a new one changes nothing.
_NEW_FLAG_DEFAULTS = {
    name: keyword.default
    for name, keyword in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*_FLAGS, "experts_class", "experts_interface")
}
# Where torch's parametrizations, and so PEFT, and FSDP1 keep what they compute the weights from.
_WRAPPER_STATE = ("parametrizations", "_flat_param")


def split_experts(model: nn.Module, mesh: DeviceMesh, *, capacity: int | None = None) -> None:
    """Keep only this rank's experts, and from now on send each token to the ranks of its experts.

    The experts' weights become DTensors, cut along the experts. Their gradients are those of the sum of the
    mesh's losses. Call it on every rank with the same weights, before `fully_shard` and the optimizer.

    Args:
        model: A transformers model, or part of one, whose SwiGLU experts are set to one of our names.
        mesh: One-dimensional, of a size that divides the number of experts.
        capacity: As in `ng.moe.experts`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, as mesh["ep"] does; got shape {mesh.shape}')
    if capacity is not None:
        check_integer("capacity", capacity, 1)
    # `use_experts_implementation` leaves no other mark.
    layers: dict[str, Any] = {
        name or type(module).__name__: module
        for name, module in model.named_modules()
        if hasattr(module, "has_gate") and hasattr(module, "is_concatenated")
    }
    if not layers:
        raise ValueError(f"model must use transformers' experts interface; {type(model).__name__} does not")
    # All are checked before any changes.
    for name, experts in layers.items():
        _check_splittable(name, experts, mesh.size())
    for experts in layers.values():
        for name in _SWIGLU_WEIGHTS:
            whole = getattr(experts, name)
            own = whole.detach().chunk(mesh.size())[mesh.get_local_rank()]
            own = own.clone(memory_format=torch.contiguous_format)
            setattr(
                experts, name, nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), whole.requires_grad)
            )
        # Its presence also tells our split from a DTensor of anyone else's.
        experts._narrowgauge_capacity = capacity


def _check_splittable(name: str, experts: Any, ranks: int) -> None:
    _refuse_unknown_features(experts)
    if not _is_plain_swiglu(experts):
        raise ValueError(
            f"only SwiGLU experts without biases can be split; {name} is a {type(experts).__name__} "
            "with another layout, gate or activation, or with a norm"
        )
    if (implementation := experts.config._experts_implementation) not in IMPLEMENTATIONS.values():
        raise ValueError(
            f'call model.set_experts_implementation("narrowgauge") first; {name} uses {implementation!r}'
        )
    if isinstance(experts.down_proj, DTensor):
        raise ValueError(f"split the experts once, and before fully_shard; {name} is already sharded")
    if len(experts.down_proj) % ranks:
        raise ValueError(
            f"the mesh's {ranks} ranks must divide the {len(experts.down_proj)} experts of {name}"
        )


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, recipe: str
) -> Tensor:
    """(T, H) -> (T, H), for any module that transformers' `use_experts_implementation` decorates."""
    _refuse_unknown_features(experts)
    tokens = hidden_states.to(autocast_dtype(hidden_states.device) or hidden_states.dtype)
    if hasattr(experts, "_narrowgauge_capacity"):
        gate_up, down = (_weight(experts, name, local=True) for name in _SWIGLU_WEIGHTS)
        split = {
            "group": experts.down_proj.device_mesh.get_group(),
            "capacity": experts._narrowgauge_capacity,
        }
        out = moe.experts(tokens, top_k_index, top_k_weights, gate_up, down, recipe=recipe, **split)
    elif _is_plain_swiglu(experts):
        gate_up, down = _weight(experts, "gate_up_proj"), _weight(experts, "down_proj")
        out = moe.experts(tokens, top_k_index, top_k_weights, gate_up, down, recipe=recipe)
    else:
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        out = moe.experts(
            *(tokens, top_k_index, top_k_weights, _weight(experts, first), _weight(experts, "down_proj")),
            recipe=recipe,
            activation=experts._apply_gate if experts.has_gate else experts.act_fn,
            gate_up_bias=getattr(experts, f"{first}_bias") if experts.has_bias else None,
            down_bias=experts.down_proj_bias if experts.has_bias else None,
            post_expert_norm=experts._apply_post_expert_norm if _has_norm(experts) else None,
        )
    return out.to(hidden_states.dtype)


def _refuse_unknown_features(experts: Any) -> None:
    """We replace the module's forward, so whatever we do not know of would be dropped silently."""
    flags = [
        name for name, default in _NEW_FLAG_DEFAULTS.items() if getattr(experts, name, default) != default
    ]
    # Flags that a model sets itself. Dynamo cannot list a module's attributes.
    if not torch.compiler.is_compiling():
        raised = [name for name, value in vars(experts).items() if value is True and name not in _FLAGS]
        flags += [
            name for name in raised if name.startswith(("has_", "is_")) and name not in _NEW_FLAG_DEFAULTS
        ]
    weights = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    known = [*weights, *[f"{name}_bias" for name in weights if experts.has_bias], "act_fn", *_WRAPPER_STATE]
    state = [*experts.named_parameters(recurse=False), *experts.named_buffers(recurse=False)]
    others = tuple([name for name, _ in (*state, *experts.named_children()) if name not in known])
    if unknown := [*flags, *_unused_members(type(experts), others, _has_norm(experts))]:
        raise ValueError(
            f"narrowgauge does not know what {type(experts).__name__} does with {', '.join(unknown)}. "
            'Use another experts implementation, such as "grouped_mm".'
        )


@torch.compiler.assume_constant_result
def _unused_members(cls: type, state: tuple[str, ...], has_norm: bool) -> tuple[str, ...]:
    """Those of `state`, and of the class's `_apply_*` hooks, that the hooks which we call never name."""
    used = ["_apply_gate", *(["_apply_post_expert_norm"] if has_norm else [])]
    for name in used:  # It grows, by the methods that they call.
        if inspect.isfunction(method := getattr(cls, name, None)):
            used += [each for each in inspect.unwrap(method).__code__.co_names if each not in used]
    own = [name for base in cls.__mro__ if base not in (nn.Module, object) for name in vars(base)]
    hooks = [name for name in own if name.startswith("_apply_") and name != "_apply_post_expert_norm"]
    return tuple(name for name in (*state, *hooks) if name not in used)


def _has_norm(experts: Any) -> bool:
    # transformers 5.17 lacks the flag.
    return getattr(experts, "has_post_expert_norm", False)


def _is_plain_swiglu(experts: Any) -> bool:
    return (
        experts.has_gate
        and not experts.has_bias
        and not _has_norm(experts)
        and type(experts)._apply_gate is _default_apply_gate
        and "_apply_gate" not in experts.__dict__
        and (type(experts.act_fn) in (SiLUActivation, nn.SiLU) or experts.act_fn is nn.functional.silu)
    )


def _weight(experts: Any, name: str, *, local: bool = False) -> Tensor:
    """(experts, outputs, inputs)."""
    weight = getattr(experts, name).to_local() if local else getattr(experts, name)
    return weight.mT if experts.is_transposed else weight


for _recipe, _name in IMPLEMENTATIONS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, functools.partial(_experts_forward, recipe=_recipe))
