"""Tensors as the plain memory that both transports move."""

import torch
from torch import Tensor


def as_flat(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense tensor's memory."""
    return x.as_strided((x.numel(),), (1,)).view(dtype) if x.numel() else x.new_empty(0, dtype=dtype)
