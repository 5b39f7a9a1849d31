"""FSDP2's private names: where each parameter lies in the flat buffers that it communicates, and as what.

Nothing private is imported. `param_groups` tries every name, so a missing one shows before anything changes.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.fsdp import FSDPModule

from narrowgauge.runtime.compat.lookup import warn_once


class Shard(NamedTuple):
    """One parameter's place in each rank's row of a flat buffer."""

    position: int  # in `ParamGroup.parameters()`
    elements: int  # with padding
    dtype: torch.dtype  # where these differ, the buffer is of bytes


class AllGatherExtension(Protocol):
    """What is gathered in place of a parameter that is evenly sharded along dimension 0."""

    def count_bytes(self, shard: Tensor) -> int: ...

    def before(self, shard: Tensor, parameter: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """Dense tensors, which are joined along dimension 0. The module computes in `dtype`."""

    def after(self, gathered: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The parameter, of views alone. It is made once, and later gathers refill its memory."""


class ShardedParam:
    def __init__(self, own: Any) -> None:
        self._own = own
        self.parameter: Tensor = getattr(own._module_info.module, own._module_info.param_name)
        self.shape: torch.Size = own._orig_size
        self.dim: int = own.fsdp_placement.dim
        self.ranks: int = getattr(own.mesh_info, "shard_mesh_size", 1)
        self.is_offloaded: bool = own.offload_to_cpu
        self.reshards_to_fewer = own.post_forward_mesh_info not in (None, own.mesh_info)
        self.has_been_gathered = bool(own.all_gather_outputs)
        self.has_other_extension = not isinstance(own, _Extended) and _gathers_itself(own)

    def gather_through(self, extension: AllGatherExtension) -> None:
        if not isinstance(self._own, _Extended):
            kind: type = type(self._own)
            self._own.__class__ = _extend(kind)
        self._own.extension = extension
        self._own._init_extensions()


class _Extended:
    """FSDP2 looks for its hooks on the local tensor, which it replaces when a checkpoint is loaded.

    A tensor subclass would carry them, but into every optimizer and checkpoint too.
    """

    extension: AllGatherExtension
    sharded_param: Any

    @property
    def _sharded_local_tensor(self: Any) -> Tensor:
        local = self.sharded_param._local_tensor

        def before(mesh: Any) -> tuple[Sequence[Tensor], None]:
            dtype = self.param_dtype or self.orig_dtype
            return tuple(self.extension.before(local, self.sharded_param, dtype)), None

        def after(gathered: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Any = None) -> Any:
            return (self.extension.after(gathered, self._orig_size, dtype), gathered) if out is None else None

        hooked = local.detach()
        hooked.fsdp_pre_all_gather, hooked.fsdp_post_all_gather = before, after
        return hooked


@functools.cache
def _extend(kind: type) -> type:
    return type(kind.__name__, (_Extended, kind), {})


def _gathers_itself(own: Any) -> bool:
    return hasattr(own._sharded_local_tensor, "fsdp_pre_all_gather")


class ParamGroup:
    """The parameters of one module on one mesh, which share each all-gather and reduce-scatter."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def parameters(self) -> list[Tensor]:
        """As the model holds them now, sharded or not."""
        owners = [own._module_info for own in self._group.fsdp_params]
        return [getattr(owner.module, owner.param_name) for owner in owners]

    def params(self) -> list[ShardedParam]:
        return [*map(ShardedParam, self._group.fsdp_params)]

    def all_gather_layout(self) -> list[Shard]:
        """Empty unless the coming all-gather is of the plain master weights, and of our extensions' bytes."""
        params = self._group.fsdp_params
        # After `reshard_after_forward=n` it is of gathered weights. A subclass may have its own format.
        if any(
            own.sharded_state.name != "SHARDED" or (not isinstance(own, _Extended) and _gathers_itself(own))
            for own in params
        ):
            return []
        return [self._gathered_shard(position, own) for position, own in enumerate(params)]

    def reduce_scatter_layout(self, dtype: torch.dtype) -> list[Shard]:
        """If every trainable parameter got a gradient. FSDP2 leaves the others out, without saying which."""
        params = self._group.fsdp_params
        # Newer releases sort the gradients by their `grad_dtype`.
        order = getattr(self._group, "_reduce_scatter_param_indices", None) or range(len(params))
        return [
            self._shard(position, dtype) for position in order if params[position].sharded_param.requires_grad
        ]

    def set_collectives(self, all_gather: object, reduce_scatter: object) -> None:
        """`set_custom_all_gather` and `set_custom_reduce_scatter` refuse a module with several groups."""
        self._group._all_gather_comm, self._group._reduce_scatter_comm = all_gather, reduce_scatter

    def _gathered_shard(self, position: int, own: Any) -> Shard:
        if isinstance(own, _Extended):
            return Shard(position, own.extension.count_bytes(own.sharded_param._local_tensor), torch.uint8)
        # The first forward pass sets `param_dtype`.
        return self._shard(position, getattr(own, "param_dtype", None) or own.sharded_param.dtype)

    def _shard(self, position: int, dtype: torch.dtype) -> Shard:
        return Shard(position, self._group.fsdp_params[position].padded_sharded_param_size.numel(), dtype)


def param_groups(modules: Iterable[FSDPModule], *, cost: str) -> list[ParamGroup]:
    """The modules' own groups. If this torch lacks a name that they need: none, and a warning of `cost`."""
    try:
        return [group for module in modules for group in _own_groups(module)]
    except AttributeError as error:
        warn_once(f"torch.distributed.fsdp:{type(error.obj).__name__}.{error.name}", cost)
        return []


def _own_groups(module: FSDPModule) -> list[ParamGroup]:
    state: Any = module._get_fsdp_state()
    # Older releases have at most one.
    found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    found = [group for group in found if group is not None]
    for group in found:
        _require(group, "_all_gather_comm", "_reduce_scatter_comm", "fsdp_params")
        for own in group.fsdp_params:
            _require(
                own, "sharded_param", "sharded_state", "_sharded_local_tensor", "padded_sharded_param_size"
            )
            _require(own._module_info, "module", "param_name")
            _require(own, "_init_extensions")
            ShardedParam(own)
            if not any("param_dtype" in inspect.get_annotations(kind) for kind in type(own).__mro__):
                _require(own, "param_dtype")
    return [ParamGroup(group) for group in found]


def premul_factor(op: ReduceOp) -> float:
    """Of a PREMUL_SUM. In torch 2.11 only its pickled form tells."""
    state: Any = op.__getstate__()
    return state[1]


def _require(owner: object, *names: str) -> None:
    for name in names:
        getattr(owner, name)
