"""When an operation may skip its custom op, whose dispatch costs as much as several kernel launches."""

import torch
from torch.autograd import forward_ad

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_observed(*tensors: torch.Tensor | None) -> bool:
    """Whether a compiler, mode, transform or subclass needs to see the operation as one op."""
    return (
        torch.compiler.is_compiling()
        or any(tensor is not None and not _is_as_stored(tensor) for tensor in tensors)
        or torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def refuse_transforms(name: str, *tensors: torch.Tensor | None) -> None:
    """A custom op would silently give these a derivative of zero."""
    if torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active() or any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            f"{name} needs reverse-mode autograd; got a torch.func transform or a forward-mode tangent"
        )


def _is_as_stored(tensor: torch.Tensor) -> bool:
    """Lazily negated and lazily zero tensors get their values from the dispatcher."""
    return type(tensor) in _PLAIN and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
