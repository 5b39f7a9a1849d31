"""The private and renamed names of torch.distributed: groups by name, and symmetric memory."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.compat.lookup import find, optional, required, warn_once

_C10D = "torch._C._distributed_c10d"
_NO_KERNELS = "narrowgauge's collective kernels cannot run"

# Some releases warn of the older names.
all_gather_single: Callable[..., Any] = find(
    "torch.distributed:all_gather_single", "torch.distributed:all_gather_into_tensor"
)
reduce_scatter_single: Callable[..., Any] = find(
    "torch.distributed:reduce_scatter_single", "torch.distributed:reduce_scatter_tensor"
)

_groups_seen: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()
group_named = optional(
    f"{_C10D}:_resolve_process_group",
    instead=_groups_seen.__getitem__,
    cost="a group's first collective must be made outside torch.compile",
)
_must_remember = find(f"{_C10D}:_resolve_process_group") is None


def remember_group(group: ProcessGroup) -> None:
    """So that `group_named` finds it, even without torch's own table."""
    if _must_remember and isinstance(group, dist.ProcessGroup):
        _groups_seen[group.group_name] = group


def is_unflattening() -> bool:
    """Whether the caller was called to rebuild a flattened optimizer state, directly or through one wrapper.

    torch.distributed.checkpoint and torchtitan give that function the same name.
    """
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    for _ in range(3):
        frame = frame.f_back if frame else None
        if frame and frame.f_code.co_name == "_unflatten_optim_state_dict":
            return True
    return False


# What DDP, torch.compile and activation checkpointing call the module that they wrap.
WRAPPED_BY_TORCH = ("module", "_orig_mod", "_checkpoint_wrapped_module")
WRAPPED_BY_FSDP1 = "_fsdp_wrapped_module"
# Unpickling the index of a distributed checkpoint calls it.
layout_named = find("torch.serialization:_get_layout")


def is_gathered(weight: Tensor) -> bool:
    """Whether it lies in memory that FSDP2 gathers and frees. A recomputation gets the same answer."""
    if torch.compiler.is_compiling():
        # A traced weight has no memory. The graph keeps its answer.
        return _is_fsdp_running()
    if type(weight) not in (Tensor, torch.nn.Parameter) or not _fsdp_registry():
        return False
    if weight.layout != torch.strided or eager.is_wrapped(weight):
        return False
    storage = weight.untyped_storage()
    if (answer := _gathered.get(storage)) is None:
        answer = _gathered[storage] = any(each.untyped_storage() is storage for each in _all_gather_outputs())
    return answer


_gathered: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def _fsdp_registry() -> Any:
    if (module := sys.modules.get("torch.distributed._composable_state")) is None:
        return {}
    if not hasattr(module, "_module_state_mapping"):
        warn_once(
            f"{module.__name__}:_module_state_mapping", 'FSDP2 needs cast_weights("recast") to save memory'
        )
    return getattr(module, "_module_state_mapping", {})


def _fsdp_states() -> list[Any]:
    return [reference() for reference in list(_fsdp_registry().values())]


@torch.compiler.assume_constant_result
def _is_fsdp_running() -> bool:
    phases = (getattr(state, "_training_state", None) for state in _fsdp_states())
    return any(phase is not None and phase.name != "IDLE" for phase in phases)


def _all_gather_outputs() -> Iterator[Tensor]:
    for state in _fsdp_states():
        # torch 2.11 has one group for each state, and later versions a list.
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            for parameter in getattr(group, "fsdp_params", ()):
                yield from getattr(parameter, "all_gather_outputs", ())


def is_fsdp1_managed(parameter: Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a view of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local()` without its autograd function, which takes longer than a kernel's launch."""
    if (local := getattr(dtensor, "_local_tensor", None)) is not None:
        return local
    warn_once("torch.distributed.tensor:DTensor._local_tensor", "the optimizer costs the host more time")
    return dtensor.to_local()


_allocate = required(f"{_C10D}:_SymmetricMemory.empty_strided_p2p", cost=_NO_KERNELS)
_rendezvous = required(f"{_C10D}:_SymmetricMemory.rendezvous", cost=_NO_KERNELS)
_register = required(f"{_C10D}:_register_process_group", cost=_NO_KERNELS)
_unregister = required(f"{_C10D}:_unregister_process_group", cost=_NO_KERNELS)
_detect_links = required(f"{_C10D}:_detect_dma_connectivity", cost=_NO_KERNELS)
_storage_at = required("torch._C:_construct_storage_from_data_pointer", cost="ranks cannot be streams")
# For the programs that watch torch's own symmetric memory, or race it.
symmetric_memory = required("torch.distributed._symmetric_memory", cost="the suite cannot judge solutions")
symmetric_handle_class = required(f"{_C10D}:_SymmetricMemory", cost="the suite cannot judge solutions")
# (uint32 words, index, value), in the current stream's order.
write_word = optional(
    f"{_C10D}:_SymmetricMemory.stream_write_value32",
    instead=lambda words, index, value: words.view(torch.int32)[index].fill_(value),
    cost="start_all_gather needs a free SM to raise each flag",
)


def empty_symmetric(size: int, device: torch.device) -> Tensor:
    """Bytes of their own, outside any memory pool, so that freeing them unmaps them."""
    return _allocate()((size,), (1,), torch.uint8, device)


def rendezvous(own: Tensor, store: dist.Store, rank: int, ranks: int) -> Any:
    """Map the peers' bytes. The ranks talk through `store`. Returns torch's handle."""
    with (
        group_over(store, rank, ranks, f"narrowgauge-{own.data_ptr()}") as name,
        torch.cuda.device(own.device),
    ):
        return _rendezvous()(own, name)


@contextmanager
def group_over(store: dist.Store, rank: int, ranks: int, name: str) -> Iterator[str]:
    """A group with no back end, which torch's C++ finds by this name."""
    group, register, unregister = dist.ProcessGroup(store, rank, ranks), _register(), _unregister()
    register(name, group)
    try:
        yield name
    finally:
        unregister(name)


def nvlinks(device: torch.device) -> list[int]:
    """The links from this GPU to each visible one. Raises RuntimeError without NVML."""
    return _detect_links()(torch.autograd.DeviceType.CUDA, "nvlink").matrix[device.index]


def unowned_bytes(buffer: Tensor) -> Tensor:
    """A view that does not keep its memory alive, like that of a peer's."""
    return buffer.new_empty(0).set_(_storage_at()(buffer.data_ptr(), buffer.device, buffer.nbytes))
