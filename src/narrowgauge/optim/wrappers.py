"""Seeing a model's parameters through the wrappers that rename or flatten them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from narrowgauge.runtime.compat.distributed import WRAPPED_BY_FSDP1, WRAPPED_BY_TORCH, is_fsdp1_managed

# What PEFT's models, tuners and layers call the module that they wrap.
_WRAPPED_BY_PEFT = ("base_model", "model", "base_layer", "original_module", "token_adapter")
# What pruning and the hook-based spectral_norm and weight_norm add to a weight's name.
_SUFFIXES = ("_orig", "_v", "_g")

USE_FSDP2 = (
    "FullyShardedDataParallel (FSDP1) and DeepSpeed's ZeRO flatten matrices, and Muon needs their shapes; "
    "shard with torch.distributed.fsdp.fully_shard (fsdp_version 2 in Accelerate and Trainer), or use AdamW"
)


class Step(NamedTuple):
    """One attribute on the way to a parameter."""

    holder: nn.Module
    name: str


class Site(NamedTuple):
    """Where a parameter would be without wrappers. An adapter has the path of the weight that it adapts."""

    parameter: Tensor
    path: tuple[Step, ...]
    is_adapter: bool = False


def sites_as_named(model: nn.Module) -> Iterator[Site]:
    """One for each use of each parameter, with wrappers left in its path."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names = name.split(".")
        path = (Step(model.get_submodule(".".join(names[:depth])), own) for depth, own in enumerate(names))
        yield Site(parameter, tuple(path))


def sites(module: nn.Module, path: tuple[Step, ...] = ()) -> Iterator[Site]:
    """One for each use of each parameter."""
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    children = _children(module)

    def to(name: str, holder: nn.Module = module) -> tuple[Step, ...]:
        return (*path, Step(holder, name))

    base = dict(module.named_children()).get("base_layer")
    if base is not None and hasattr(type(module), "adapter_layer_names"):
        children.pop("base_layer", None)
        yield from sites(base, path)
        adapted = to(getattr(module, "parameter_name", "weight"), _unwrap(base))
        adapters = [*own.values(), *(each for child in children.values() for each in child.parameters())]
        yield from (Site(adapter, adapted, is_adapter=True) for adapter in adapters)
        return
    for name, parameter in own.items():
        yield Site(parameter, to(_weight_name(module, name)))
    for name, child in children.items():
        if _wraps(module, name):
            yield from sites(child, path)
        elif name == "modules_to_save" and _is_pefts(module):
            for copy in child.children():
                yield from sites(copy, path)
        elif name == "parametrizations" and parametrize.is_parametrized(module):
            for weight, chain in child.named_children():
                for inner, parameter in chain.named_parameters():
                    yield Site(parameter, to(weight), is_adapter=not inner.startswith("original"))
        else:
            yield from sites(child, to(name))


def class_name(module: nn.Module) -> str:
    """FSDP2 and parametrizations replace a module's class with a subclass, whose name has a prefix."""
    return re.sub("^(FSDP|Parametrized)+", "", type(module).__name__)


def _wraps(module: nn.Module, name: str) -> bool:
    return name in (*WRAPPED_BY_TORCH, WRAPPED_BY_FSDP1) or (name in _WRAPPED_BY_PEFT and _is_pefts(module))


def _is_pefts(module: nn.Module) -> bool:
    return any(each.__module__.startswith("peft.") for each in type(module).__mro__)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Those with parameters. Unlike `named_children`, it has every name of a module that is used twice."""
    everything = module.named_modules(remove_duplicate=False)
    return {
        name: child
        for name, child in everything
        if name and "." not in name and next(child.parameters(), None) is not None
    }


def _unwrap(module: nn.Module) -> nn.Module:
    inner = (child for name, child in module.named_children() if _wraps(module, name))
    return module if (child := next(inner, None)) is None else _unwrap(child)


def _weight_name(module: nn.Module, name: str) -> str:
    """The hooks leave the weight itself as a plain attribute."""
    stem = name.rpartition("_")[0]
    return stem if name.endswith(_SUFFIXES) and isinstance(vars(module).get(stem), Tensor) else name


def check_not_flattened(model: nn.Module) -> None:
    """Flattened matrices would pass for vectors, and silently go to AdamW."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    # FSDP1 marks true vectors too, and leaves the shapes alone if it does not shard.
    keeps_shapes = any(is_fsdp1_managed(weight) and weight.dim() > 1 for weight in trained.values())
    matrices = {
        weight
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.Embedding)
        for name, weight in module.named_parameters(recurse=False)
        if name == "weight"
    }
    for name, weight in trained.items():
        was_matrix = weight in matrices or len(getattr(weight, "ds_shape", ())) > 1
        if weight.dim() < 2 and (was_matrix or (is_fsdp1_managed(weight) and not keeps_shapes)):
            raise ValueError(
                f"parameters must have their own shapes; got {name} flattened to {tuple(weight.shape)}. "
                + USE_FSDP2
            )
