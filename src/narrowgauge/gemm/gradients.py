"""The gradient buffers that every recipe fills."""

import torch


def is_transposed(w: torch.Tensor) -> bool:
    """Whether (G, K, N) weights are stored as (G, N, K), the way `nn.Linear` stores them."""
    return bool(w.stride(1) < w.stride(2))


def empty_gradients(
    grad: torch.Tensor,
    groups: int,
    inputs: int,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    transposed: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Buffers for the gradients of x, w and bias. w's takes its layout, or autograd would copy it.

    One without a dtype is not needed. It is left empty, since a custom op cannot return None.
    """
    rows, outputs = grad.shape
    w_shape = (groups, outputs, inputs) if transposed else (groups, inputs, outputs)
    dx, dw, dbias = (
        grad.new_empty(0 if dtype is None else shape, dtype=dtype)
        for shape, dtype in (((rows, inputs), x_dtype), (w_shape, w_dtype), ((groups, outputs), bias_dtype))
    )
    return dx, dw.mT if transposed and w_dtype is not None else dw, dbias


def needed_dtypes(*inputs: torch.Tensor | None) -> list[torch.dtype | None]:
    """Each input's dtype if it needs a gradient, else None."""
    return [t.dtype if t is not None and t.requires_grad else None for t in inputs]


def only_needed(
    gradients: tuple[torch.Tensor, ...], dtypes: list[torch.dtype | None]
) -> list[torch.Tensor | None]:
    return [None if dtype is None else gradient for gradient, dtype in zip(gradients, dtypes, strict=True)]
