"""Errors, and the checks that word them the same way everywhere: what was needed, then what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Protocol

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Shaped(Protocol):
    """A tensor, quantized or not."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> torch.device: ...


class UserError(Exception):
    """Something the person running a command can mend. The command prints it as one line."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}; got {dtype}")


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype] | None = FLOAT_DTYPES) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a sparse or nested one")
    if dtypes is not None:
        check_dtype(name, value.dtype, dtypes)


def check_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> None:
    if not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not (least <= float(value) <= most and -math.inf < float(value) < math.inf):
        bounds = f"from {least} to {most}" if most < math.inf else f"finite and at least {least}"
        raise ValueError(f"{name} must be {bounds if least > -math.inf else 'finite'}; got {value}")


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | Integral):
        raise TypeError(f"{name} must be an integer; got {type(value).__name__}")
    if value < least or (most is not None and value > most):  # type: ignore[operator]
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}; got {value}")


def check_shape(name: str, tensor: Shaped, **sizes: int | None) -> None:
    """Require one dimension for each keyword, of that size unless it is None."""
    if len(tensor.shape) != len(sizes) or any(
        size is not None and size != actual for size, actual in zip(sizes.values(), tensor.shape, strict=True)
    ):
        needed = ", ".join(label if size is None else f"{label}={size}" for label, size in sizes.items())
        raise ValueError(f"{name} must have shape ({needed}); got {tuple(tensor.shape)}")


def check_device(name: str, tensor: Shaped, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, with the first operand; got {tensor.device}")


def printable(text: str) -> str:
    """A file name may hold newlines or terminal escapes; show them instead of obeying them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
