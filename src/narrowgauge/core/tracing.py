"""When an operation may skip its custom op, whose dispatch costs as much as several kernel launches."""

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


def is_observed(*tensors: torch.Tensor | None) -> bool:
    """Whether a compiler, mode, transform or subclass needs to see the operation as one op."""
    return (
        torch.compiler.is_compiling()
        or any(type(tensor) not in _PLAIN for tensor in tensors)
        or (tensors[0] is not None and tensors[0].is_meta)
        or torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )
