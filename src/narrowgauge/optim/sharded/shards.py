"""What a DTensor's placements mean for this rank's part of it."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from narrowgauge.comm import all_reduce
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.compat.distributed import local_tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# The mesh dimensions that shard one dimension of a tensor. Each splits the parts that the one before left.
ShardDims = tuple[int, ...]


class MeshPosition(NamedTuple):
    """A mesh's shape, and this rank's coordinate in it."""

    sizes: tuple[int, ...]
    coordinate: tuple[int, ...]


# A mesh works these out anew each time, which for every parameter would take longer than its kernels.
_positions: weakref.WeakKeyDictionary[DeviceMesh, MeshPosition] = weakref.WeakKeyDictionary()


def local(tensor: Tensor) -> Tensor:
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def mesh_position(mesh: DeviceMesh) -> MeshPosition:
    """By rank in each group, which is the order in which collectives concatenate shards."""
    if (position := _positions.get(mesh)) is None:
        coordinate = tuple(mesh.get_local_rank(dim) if size > 1 else 0 for dim, size in enumerate(mesh.shape))
        position = _positions[mesh] = MeshPosition(tuple(mesh.shape), coordinate)
    return position


def shard_dims_of(tensor: "DTensor") -> tuple[ShardDims, ...]:
    return _shard_dims(tuple(tensor.placements), mesh_position(tensor.device_mesh).sizes, tensor.dim())


@functools.cache
def _shard_dims(placements: tuple[Any, ...], sizes: tuple[int, ...], dims: int) -> tuple[ShardDims, ...]:
    shard_dims: list[list[int]] = [[] for _ in range(dims)]
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate() or sizes[mesh_dim] == 1:
            continue
        if placement.is_partial():
            raise ValueError(f"parameters must be sharded or replicated; got {placements}")
        # FSDP2 shards what tensor parallelism has already sharded, into `split_factor` parts.
        later, factor = shard_dims[placement.dim], getattr(placement, "split_factor", 1)
        parts = [math.prod(sizes[dim] for dim in later[:count]) for count in range(len(later) + 1)]
        if factor not in parts:
            raise ValueError(f"each shard must be one block of its parameter; got {placements}")
        later.insert(parts.index(factor), mesh_dim)
    return tuple(map(tuple, shard_dims))


def span(length: int, shard_dims: ShardDims, sizes: Sequence[int], coordinate: Sequence[int]) -> range:
    """What the rank at `coordinate` holds of one dimension. As in `torch.chunk`, the last may get nothing."""
    held = range(length)
    for dim in shard_dims:
        chunk = ceil_div(len(held), sizes[dim])
        held = held[coordinate[dim] * chunk : (coordinate[dim] + 1) * chunk]
    return held


def check_shard(name: str, parameter: "DTensor") -> None:
    mesh, shard = parameter.device_mesh, local(parameter)
    if mesh.get_coordinate() is None:
        raise ValueError(f"parameters must be on a mesh that includes this rank; {name} is on {mesh}")
    shape = tuple(
        len(span(length, shard_dims, *mesh_position(mesh)))
        for length, shard_dims in zip(parameter.shape, shard_dims_of(parameter), strict=True)
    )
    if shard.shape != shape and (shard.numel() or math.prod(shape)):
        raise ValueError(
            f"with placements {parameter.placements}, this rank must hold {shape} of {name}; "
            f"got {tuple(shard.shape)}"
        )


def check_same_sharding(
    name: str, tensor: Tensor, parameter: Tensor, *, may_redistribute: bool = False
) -> None:
    """Raise unless `tensor` is sharded as its parameter is or, if it may move, at least on the same mesh."""
    if not _has_same_sharding(tensor, parameter, may_redistribute):
        raise RuntimeError(
            f"{name} must be, like its parameter, {_describe(parameter)}; got {_describe(tensor)}"
        )


def _has_same_sharding(tensor: Tensor, parameter: Tensor, may_redistribute: bool) -> bool:
    if not is_dtensor(parameter):
        return not is_dtensor(tensor)
    if not is_dtensor(tensor) or tensor.device_mesh != parameter.device_mesh:
        return False
    if tensor.placements != parameter.placements:
        return may_redistribute
    ours, theirs = local(tensor), local(parameter)
    return ours.shape == theirs.shape or ours.numel() == theirs.numel() == 0


def _describe(tensor: Tensor) -> str:
    if not is_dtensor(tensor):
        return f"a plain tensor of shape {tuple(tensor.shape)}"
    return (
        f"a DTensor of local shape {tuple(local(tensor).shape)}, {tensor.placements} on {tensor.device_mesh}"
    )


def local_gradient(parameter: Any) -> Tensor:
    """What matches this rank's shard. Autograd leaves some gradients unsummed, or sharded in another way."""
    gradient = parameter.grad
    if not is_dtensor(gradient) or gradient.placements == parameter.placements:
        return local(gradient)
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, values, placements = gradient.device_mesh, local(gradient), list(gradient.placements)
    for dim, placement in enumerate(placements):
        if type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            values = all_reduce(values, op=placement.reduce_op, group=mesh.get_group(dim))
            placements[dim] = Replicate()
    summed = DTensor.from_local(values, mesh, placements, shape=gradient.shape, stride=gradient.stride())
    moved = summed.redistribute(placements=parameter.placements)
    check_same_sharding("a gradient", moved, parameter)
    # Torch's own collectives return before they have run.
    return getattr(local(moved), "wait", lambda: local(moved))()
