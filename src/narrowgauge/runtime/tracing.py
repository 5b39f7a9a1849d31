"""What surrounds a call: autocast, transforms, and whether it may skip its custom op.

An op's dispatch costs as much as several kernel launches.
"""

from collections.abc import Callable
from typing import Any

import torch

from narrowgauge.runtime.compat import eager

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether a compiler, mode, transform or subclass needs to see the operation as one op."""
    return (
        torch.compiler.is_compiling()
        or not all(map(_is_as_stored, tensors))
        or torch.overrides.has_torch_function(tensors)
        or eager.count_dispatch_modes() > 0
        or eager.is_under_transform(tensors)
        or torch.jit.is_tracing()
    )


def refuse_transforms(name: str, *tensors: torch.Tensor | None) -> None:
    """A custom op would silently give these a derivative of zero."""
    if torch.compiler.is_compiling():
        return
    if eager.is_under_transform(tensors) or eager.has_tangent(tensors):
        raise NotImplementedError(
            f"{name} needs reverse-mode autograd; got a torch.func transform or a forward-mode tangent"
        )


def needs_op(name: str, *tensors: torch.Tensor | None) -> bool:
    """Whether autograd or a tracer must see the call. Raises under transforms."""
    refuse_transforms(name, *tensors)
    is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return is_tracked or is_traced(*tensors)


def differentiate_first_result(
    op: torch.library.CustomOpDef, save: Callable[..., None], differentiate: Callable[..., Any]
) -> None:
    """Register the backward pass of an op whose other results exist only to be saved for it."""

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[1:])
        # Otherwise autograd would fill a gradient of zeros for each of them.
        ctx.set_materialize_grads(False)

    op.register_autograd(lambda ctx, grads: differentiate(ctx, grads[0]), setup_context=set_up)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _is_as_stored(tensor: torch.Tensor | None) -> bool:
    """Lazily negated and lazily zero tensors get their values from the dispatcher. So do wrapped ones."""
    if tensor is None:
        return True
    return type(tensor) in PLAIN and not (
        tensor.is_meta or tensor.is_neg() or eager.is_lazily_zero(tensor) or eager.is_wrapped(tensor)
    )
