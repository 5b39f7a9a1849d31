"""What a wrapper subclass of Tensor needs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch._ops import OpOverload

# For `__torch_function__`: attributes then cost what they do on a plain tensor.
# Parameter's is `torch._C._disabled_torch_function_impl`, under a name that no release can lack.
no_torch_function: Any = torch.nn.Parameter.__torch_function__


def wrapper_tensor(
    cls: type,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    strides: tuple[int, ...] | None = None,
) -> Any:
    """An instance of `cls` that has these properties, and no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def is_mutating(op: "OpOverload") -> bool:
    return op._schema.is_mutable


def wait_for_collective(result: Tensor) -> Tensor:
    """Of a functional collective, such as `DTensor.full_tensor` makes."""
    return torch.ops._c10d_functional.wait_tensor(result)


def is_conversion(op: "OpOverload") -> bool:
    """Whether it is what `Tensor.to` runs."""
    return str(op) == "aten._to_copy.default"


def is_reshape(op: "OpOverload") -> bool:
    return str(op) in ("aten.view.default", "aten._unsafe_view.default")
