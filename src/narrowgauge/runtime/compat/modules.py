"""What `nn.Module` has no public way to do."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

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


def unsaved_buffers(module: nn.Module) -> list[str]:
    """The names of those that were registered with `persistent=False`."""
    return list(getattr(module, "_non_persistent_buffers_set", ()))
