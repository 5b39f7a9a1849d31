"""`ng.optim.clip_grad_norm_`."""

import collections
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from narrowgauge import comm
from narrowgauge.comm.calls import OPS
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import FLOAT_DTYPES
from narrowgauge.optim.sharded.shards import check_same_sharding, local, mesh_position
from narrowgauge.runtime.compat.eager import foreach_mul_, foreach_norm
from narrowgauge.runtime.tracing import is_traced

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Elements that take an H100 about as long to scale as a launch takes the host.
_LEAST_FOR_A_LAUNCH = {"cuda": 2**22}
_ranks: weakref.WeakKeyDictionary[DeviceMesh, frozenset[int]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float | str = 2.0
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for plain tensors and DTensors on any mix of meshes.

    All ranks of those meshes must call it, with the same parameters. Plain tensors are taken to be the same
    on all ranks, so call `distribute` on an `ng.moe.MoE` that has a group. It waits for the GPU only in
    a process group's first collective, and for gradients that are offloaded to the CPU.

    Args:
        max_norm: At least 0. Infinity only measures.
        norm_type: Above 0, or "inf".

    Returns:
        The norm before clipping, as a plain tensor: float32, or float64 if any parameter is.
    """
    weights = _check_parameters(parameters)
    order = _check_norms(max_norm, norm_type)
    if not weights:
        return torch.tensor(0.0)
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    device = (gradients[0] if gradients else local(weights[0])).device
    is_double = any(weight.dtype in (torch.float64, torch.complex128) for weight in weights)
    zero = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device)

    plain = [weight.grad for weight in weights if weight.grad is not None and not is_dtensor(weight)]
    norm = _norm(plain, order, zero)
    if by_ranks := _by_ranks(weights):
        parts = [_gather_norms(sharded, order, zero) for sharded in by_ranks]
        norm = torch.linalg.vector_norm(torch.cat([norm[None], *parts]), order)

    limit = max_norm.reshape(()) if isinstance(max_norm, Tensor) else float(max_norm)
    if not isinstance(limit, Tensor) and limit == math.inf:
        return norm
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    if isinstance(limit, Tensor):
        scale = scale.masked_fill((zero + limit).isposinf(), 1.0)
    for batch in _batches(gradients):
        _scale(batch, scale)
    return norm


def _scale(batch: list[Tensor], scale: Tensor) -> None:
    scale = scale.to(batch[0].device, torch.promote_types(batch[0].dtype, torch.float32))
    others = []
    for gradient in batch:
        if _is_worth_a_launch(gradient):
            from narrowgauge.optim.kernels.portable import scale_unless_one

            scale_unless_one(gradient, scale)
            torch.autograd.graph.increment_version(gradient)
        elif scale.dtype == gradient.dtype:
            others.append(gradient)
        else:
            # foreach has no fast path for mixed dtypes, and a GPU would round a 0-d scale to the gradient's.
            gradient.mul_(scale.expand(gradient.shape))
    if others:
        foreach_mul_(others, scale)


def _is_worth_a_launch(gradient: Tensor) -> bool:
    """Most steps clip nothing, which only the device knows. Our kernel then skips the gradient."""
    return (
        gradient.numel() >= _LEAST_FOR_A_LAUNCH.get(gradient.device.type, math.inf)
        and gradient.dtype in FLOAT_DTYPES
        and gradient.is_contiguous()
        and not is_traced(gradient)
        and choose_backend(gradient.device) != "reference"
    )


def _norm(tensors: list[Tensor], order: float, zero: Tensor) -> Tensor:
    """Of all the elements, with the dtype and device of `zero`."""
    norms = []
    for batch in _batches(tensors):
        dtype = torch.promote_types(batch[0].dtype, zero.dtype)
        norms.append(torch.stack(foreach_norm(batch, ord=order, dtype=dtype)).to(zero))
    return torch.linalg.vector_norm(torch.cat(norms), order) if norms else zero


def _batches(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Lists for foreach kernels. Empty tensors are left out, since they have no largest element."""
    batches = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            batches[tensor.device, tensor.dtype].append(tensor)
    return list(batches.values())


def _by_ranks(weights: list[Tensor]) -> "list[list[DTensor]]":
    """The DTensors, sorted by the ranks of their meshes.

    Gradients play no part, so a rank that lacks some still joins the same collectives.
    """
    sets = collections.defaultdict(list)
    for weight in filter(is_dtensor, weights):
        mesh = weight.device_mesh
        if (ranks := _ranks.get(mesh)) is None:
            ranks = _ranks[mesh] = frozenset(mesh.mesh.flatten().tolist())
        if mesh.get_coordinate() is not None:
            sets[ranks].append(weight)
    return list(sets.values())


def _gather_norms(weights: "list[DTensor]", order: float, zero: Tensor) -> Tensor:
    """One norm from each rank, such that every element counts on exactly one.

    Gathering, unlike reducing, gives all ranks the same bits and keeps NaN in a maximum.
    """
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norms = _norm(list(_own_shards(gradients, zero.dtype)), order, zero)[None]
    # Any of the meshes reaches all these ranks.
    mesh = min(dict.fromkeys(weight.device_mesh for weight in weights), key=lambda mesh: len(_dims(mesh)))
    for dim in _dims(mesh):
        norms = comm.all_gather(_on_device_of(mesh, norms), group=mesh.get_group(dim))
    return norms.to(zero.device)


def _own_shards(gradients: list[Any], dtype: torch.dtype) -> Iterator[Tensor]:
    """What this rank counts: the shards of which it is the first replica, with partial ones reduced."""
    layouts = collections.defaultdict(list)
    for gradient in gradients:
        layouts[gradient.device_mesh, gradient.placements].append(local(gradient))
    for (mesh, placements), shards in layouts.items():
        if partial := [dim for dim in _dims(mesh) if placements[dim].is_partial()]:
            flat = _on_device_of(mesh, torch.cat([shard.flatten() for shard in shards]).to(dtype))
            for dim in partial:
                flat = comm.all_reduce(flat, op=placements[dim].reduce_op, group=mesh.get_group(dim))
            shards = [flat]
        replicated = [dim for dim in _dims(mesh) if dim in partial or placements[dim].is_replicate()]
        if all(mesh_position(mesh).coordinate[dim] == 0 for dim in replicated):
            yield from shards


def _dims(mesh: DeviceMesh) -> list[int]:
    """Those with more than one rank."""
    return [dim for dim, size in enumerate(mesh_position(mesh).sizes) if size > 1]


def _on_device_of(mesh: DeviceMesh, x: Tensor) -> Tensor:
    """FSDP2 may offload gradients to the CPU, where NCCL cannot reach them."""
    return x if x.device.type == mesh.device_type else x.to(mesh.device_type)


def _check_parameters(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(parameters, Iterable):
        raise TypeError(
            f"parameters must be a tensor or an iterable of them; got {type(parameters).__name__}"
        )
    weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not weights and isinstance(parameters, Iterator):
        warnings.warn("parameters is an empty or exhausted iterator, so nothing is clipped", stacklevel=4)
    for weight in weights:
        if not isinstance(weight, Tensor):
            raise TypeError(f"each of parameters must be a tensor; got {type(weight).__name__}")
        if weight.grad is not None:
            _check_gradient(weight.grad, weight)
    return weights


def _check_gradient(gradient: Any, weight: Tensor) -> None:
    if gradient.layout != torch.strided:
        raise RuntimeError(
            f"gradients must be dense; got a sparse one for a parameter of shape {tuple(weight.shape)}"
        )
    check_same_sharding("a gradient", gradient, weight, may_redistribute=True)
    placements: Iterable[Any] = gradient.placements if is_dtensor(gradient) else ()
    for placement in placements:
        if placement.is_partial() and (placement.reduce_op not in OPS or gradient.is_complex()):
            raise ValueError(
                f"a partial gradient must be real, and reduced by one of {', '.join(OPS)}; "
                f"got {gradient.dtype} with {gradient.placements}"
            )


def _check_norms(max_norm: float | Tensor, norm_type: float | str) -> float:
    """Returns the norm's order."""
    if isinstance(max_norm, Tensor):
        if max_norm.numel() != 1:
            raise ValueError(f"a tensor max_norm must hold one value; got shape {tuple(max_norm.shape)}")
    elif not isinstance(max_norm, int | float | Real):
        raise TypeError(f"max_norm must be a number or a tensor; got {type(max_norm).__name__}")
    elif not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be at least 0; got {max_norm}")
    order = math.inf if norm_type == "inf" else norm_type
    if not isinstance(order, int | float | Real) or not float(order) > 0:
        raise ValueError(f"norm_type must be above 0, or 'inf'; got {norm_type!r}")
    return float(order)
