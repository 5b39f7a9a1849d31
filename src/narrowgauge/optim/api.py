"""`ng.optim.newton_schulz`: its checks and its custom ops."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.members import resolve_group
from narrowgauge.comm.ops import define
from narrowgauge.core.backend import choose_backend, fastest_backend
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import FLOAT_DTYPES, check_integer, check_tensor
from narrowgauge.optim.batching import Options, Stack, orthogonalize
from narrowgauge.optim.coefficients import Coefficients, Triple, for_each_step
from narrowgauge.optim.sharded.parallel import orthogonalize_shards
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import is_traced

DTYPES = (*FLOAT_DTYPES, torch.float64)


def newton_schulz(
    x: Tensor,
    *,
    steps: int = 5,
    coefficients: Coefficients = "simple",
    use_syrk: bool | None = None,
    group: ProcessGroup | None = None,
    dim: int | None = None,
) -> Tensor:
    """Move each matrix's singular values towards 1, and keep its singular vectors.

    The result has x's shape and dtype, but bfloat16's precision, and carries no gradient. It does not depend
    on x's scale, except that zero stays zero.

    Args:
        x: (..., M, N), with any strides.
        steps: From 0 to 99.
        coefficients: "simple", "quintic", "polar_express", "cans", "aol", "deepseekv4" or "cubic5"; or your
            own (a, b, c); or a sequence of those triples, which cycles.
        use_syrk: True for our SYRK kernels, False for torch's matmuls, and None to choose by shape.
        group: A ProcessGroup whose ranks each pass a shard of the matrices, and get that shard of the result.
        dim: With a group, the dimension that is sharded: one of the last two. Shards may be uneven or empty.
    """
    check_tensor("x", x, DTYPES)
    if is_dtensor(x):
        raise TypeError(
            "x must be a plain tensor; got a DTensor, so pass x.to_local() with its group and dim"
        )
    if x.dim() < 2:
        raise ValueError(f"x must have shape (..., M, N); got {tuple(x.shape)}")
    check_use_syrk(use_syrk, x.device)
    if (group is None) != (dim is None):
        raise ValueError(
            f"a sharded x needs both group and dim; got only {'group' if dim is None else 'dim'}"
        )
    flat = [value for triple in for_each_step(coefficients, steps) for value in triple]
    stack = x.detach().reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    arguments = (stack, flat, choose_backend(x.device), use_syrk)
    if dim is None:
        return (_op if is_traced(x) else _planned)(*arguments)[0].view(x.shape)
    check_integer("dim", dim, -x.dim(), x.dim() - 1)
    if (from_end := int(dim) % x.dim() - x.dim()) < -2:
        raise ValueError(f"dim must be one of the last two of x, of shape {tuple(x.shape)}; got {dim}")
    run = _sharded_op if is_traced(x) else _sharded
    return run(*arguments, resolve_group(group).group_name, from_end).view(x.shape)


def check_use_syrk(use_syrk: bool | None, device: torch.device) -> None:
    if use_syrk is not None and not isinstance(use_syrk, bool):
        raise TypeError(f"use_syrk must be True, False or None; got {use_syrk!r}")
    if use_syrk and choose_backend(device) == "reference":
        fastest, reason = fastest_backend(device)
        why = reason if fastest == "reference" else "the reference back end is forced"
        raise ValueError(f"use_syrk=True needs our kernels, but {why}; leave use_syrk out")


def _newton_schulz(x: Tensor, coefficients: list[float], backend: str, use_syrk: bool | None) -> list[Tensor]:
    out = x.new_empty(x.shape)
    orthogonalize([Stack(x, None, out)], Options(_triples(coefficients), backend, use_syrk))
    return [out]


def _sharded(
    x: Tensor, coefficients: list[float], backend: str, use_syrk: bool | None, group: str, dim: int
) -> Tensor:
    return orthogonalize_shards(x, dim, group, Options(_triples(coefficients), backend, use_syrk))


def _triples(flat: list[float]) -> tuple[Triple, ...]:
    return tuple(zip(flat[0::3], flat[1::3], flat[2::3], strict=True))


_planned = planned(_newton_schulz)
_op = torch.library.custom_op("narrowgauge::newton_schulz", _newton_schulz, mutates_args=())
_op.register_fake(lambda x, *_: [x.new_empty(x.shape)])
_sharded_op = define("sharded_newton_schulz", _sharded)
_sharded_op.register_fake(lambda x, *_: x.new_empty(x.shape))
