"""The custom op behind `quantize`, for the microscaled formats."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.formats import FORMATS
from narrowgauge.core.groups import check_ends
from narrowgauge.core.operand import Operand, empty_micro
from narrowgauge.quant.micro.cast import Job, cast_micro
from narrowgauge.quant.stacks import as_stack
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import is_traced


def quantize(
    x: Tensor, offs: Tensor | None, given: Tensor | None, seed: Tensor | None, *options: Any
) -> list[Tensor]:
    return (_op if is_traced(x, offs, given, seed) else _planned)(x, offs, given, seed, *options)


def _quantize(
    x: Tensor,
    offs: Tensor | None,
    given: Tensor | None,
    seed: Tensor | None,
    given_as: str,
    format: str,
    dim: int,
    rule: str,
    swizzle: bool,
    per_row: bool,
    backend: str,
) -> list[Tensor]:
    """Bytes of the elements and scales with the cast dimension last, decode scales, and the groups' ends."""
    if offs is not None:
        check_ends(offs, x.shape[0])
    if given is not None and given.is_cpu and (bad := given[~(given.isfinite() & (given > 0))]).numel():
        raise ValueError(f"{given_as} must be positive and finite; got {bad[0].item()}")
    out, padded_ends = _empty(x, offs, format, dim, swizzle, per_row)
    if per_row and dim == -2:
        x, dim = x.mT, -1
    stack = as_stack(x, by_rows=dim == -1 and not swizzle and not FORMATS[format].has_tensor_scale)
    rows, columns = (out, None) if dim == -1 else (None, out)
    cast_micro(
        Job(stack, rows, columns, rule, x.dtype, offs, padded_ends, given, given_as, per_row, seed), backend
    )
    return _results(out, padded_ends)


def _shapes(x: Tensor, offs: Tensor | None, *others: Any) -> list[Tensor]:
    *_, format, dim, _, swizzle, per_row, _ = others
    return _results(*_empty(x, offs, format, dim, swizzle, per_row))


def _empty(
    x: Tensor, offs: Tensor | None, format: str, dim: int, swizzle: bool, per_row: bool
) -> tuple[Operand, Tensor | None]:
    out = empty_micro(x, x.shape, format, dim, None if offs is None else offs.shape[0], swizzle)
    if per_row:
        out = out._replace(decode_scale=x.new_empty((*out.data.shape[:-1], 1), dtype=torch.float32))
    return out, offs.new_empty(offs.shape) if offs is not None else None


def _results(out: Operand, padded_ends: Tensor | None) -> list[Tensor]:
    """An op cannot return None, so what is absent is empty."""
    optional = (out.decode_scale, padded_ends)
    return [out.data, out.scale, *(out.data.new_empty(0) if t is None else t for t in optional)]


_planned = planned(_quantize)
_op = torch.library.custom_op("narrowgauge::quantize_micro", _quantize, mutates_args=())
_op.register_fake(_shapes)
