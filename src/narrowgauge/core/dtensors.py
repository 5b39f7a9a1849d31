"""Recognizing a DTensor without importing its module, which is slow."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    # Asked of the tensor itself, torch 2.11's dynamo says no.
    return hasattr(type(tensor), "to_local")


def to_local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor
