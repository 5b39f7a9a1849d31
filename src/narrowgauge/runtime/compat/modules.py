"""What `nn.Module` has no public way to do."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import type_before_parametrizations

from narrowgauge.runtime.compat.lookup import optional


@contextlib.contextmanager
def _shadowing(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """A module looks among its parameters only for what its own dictionary lacks."""
    with contextlib.ExitStack() as stack:
        for path, tensor in tensors.items():
            parent, _, name = path.rpartition(".")
            attributes = vars(module.get_submodule(parent))
            attributes[name] = tensor
            stack.callback(attributes.pop, name)
        yield


# (module, tensors by their dotted names), as a context. `torch.func.functional_call` serves only `forward`.
replacing_parameters = optional(
    "torch.nn.utils.stateless:_reparametrize_module",
    instead=_shadowing,
    cost="split experts whose gate or norm has parameters cannot be compiled as one graph",
)


# A module's failed look-up raises and catches an error, and its iterators are slow. These run for each token
# that is generated, so outside the compiler they read its dictionaries.


def member_names(module: nn.Module) -> list[str]:
    """Of its own parameters, buffers and children."""
    if is_compiling():
        state = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        return [name for name, _ in (*state, *module.named_children())]
    tables = (module._parameters, module._buffers, module._modules)
    return [name for table in tables for name, member in table.items() if member is not None]


def class_of(module: nn.Module) -> type:
    """From before any parametrization."""
    if is_compiling() or "parametrizations" in module._modules:
        return type_before_parametrizations(module)
    return type(module)


def own_attribute(module: nn.Module, name: str) -> Any:
    """A plain one that was set on it, or None."""
    return getattr(module, name, None) if is_compiling() else vars(module).get(name)


def has_hooks(module: nn.Module) -> bool:
    """Of its own, around its forward or its backward."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def unsaved_buffers(module: nn.Module) -> list[str]:
    """The names of those that were registered with `persistent=False`."""
    return list(getattr(module, "_non_persistent_buffers_set", ()))
