"""`split_experts`: expert parallelism for a model that has been switched."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.utils import is_accelerate_available

from narrowgauge.core.errors import check_integer, printable
from narrowgauge.integrations.frozen import FrozenWeight
from narrowgauge.integrations.transformers import layers, llama4
from narrowgauge.integrations.transformers.switching import FoundExperts, find_experts


def split_experts(model: nn.Module, mesh: DeviceMesh, *, capacity: int | None = None) -> None:
    """Keep only this rank's experts, and from now on send each token to the ranks of its experts.

    The experts' weights and biases become DTensors, cut along the experts, and any parameters of their gate
    or norm become replicated ones. Their gradients are those of the sum of the mesh's losses. Call it on
    every rank with the same weights, before `fully_shard` and the optimizer, or before making a Trainer.

    Args:
        model: A transformers model, or part of one, whose experts have been switched to narrowgauge.
        mesh: One-dimensional, of a size that divides the number of experts.
        capacity: As in `ng.moe.experts`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    check_splittable(model, mesh, capacity)
    split(model, mesh, capacity)


def mesh_of(ranks: int | DeviceMesh) -> DeviceMesh:
    """For a number: this rank's run of so many. Under torchrun, it starts the process group if need be."""
    if isinstance(ranks, DeviceMesh):
        return ranks
    check_integer("expert_parallel, unless it is a DeviceMesh,", ranks, 1)
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        raise RuntimeError("expert_parallel needs a process group: run the script under torchrun")
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if world % ranks:
        raise ValueError(f"expert_parallel must divide the {world} ranks; got {ranks}")
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda" and not dist.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return init_device_mesh(device_type, (world // ranks, ranks), mesh_dim_names=("dp", "ep"))["ep"]


def check_splittable(model: nn.Module, mesh: DeviceMesh, capacity: int | None) -> None:
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, as mesh["ep"] does; got shape {mesh.shape}')
    if capacity is not None:
        check_integer("capacity", capacity, 1)
    if not (known := _known_experts(model)):
        raise ValueError(f"model must use transformers' experts interface; {type(model).__name__} does not")
    for found, layout in known:
        _check_splittable(found, layout, mesh.size())


def split(model: nn.Module, mesh: DeviceMesh, capacity: int | None) -> None:
    """Whatever is not a DTensor yet."""
    rank = mesh.get_local_rank()
    for found, layout in _known_experts(model):
        weights = dict(found.experts.named_parameters(remove_duplicate=False))
        for name, whole in weights.items():
            if isinstance(whole, DTensor):
                continue  # `load` read only this rank's, or an earlier layer has the same gate or norm.
            if name in layout.stacks:
                placed = DTensor.from_local(_own_experts(whole, rank, mesh.size()), mesh, [Shard(0)])
            else:
                placed = DTensor.from_local(whole.detach(), mesh, [Replicate()])
            setattr(*layers.owner_of(found.experts, name), nn.Parameter(placed, whole.requires_grad))
        replicated = tuple(name for name in weights if name not in layout.stacks)
        found.experts._narrowgauge_split = layers.Split(capacity, replicated)
    if is_accelerate_available():
        # Only now, since importing Trainer takes seconds.
        from narrowgauge.integrations.transformers import trainer

        trainer.install()


def _known_experts(model: nn.Module) -> list[tuple[FoundExperts, layers.Layout]]:
    return [(found, found.layout) for found in find_experts(model) if found.layout is not None]


def _own_experts(stack: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    count = len(stack) // ranks
    if isinstance(stack, FrozenWeight):
        return stack.experts(rank * count, (rank + 1) * count)
    return stack.detach().narrow(0, rank * count, count).clone(memory_format=torch.contiguous_format)


def _check_splittable(found: FoundExperts, layout: layers.Layout, ranks: int) -> None:
    name, experts = printable(found.name), found.experts
    layers.refuse_unknown_features(experts, layout)
    if found.llama4_block is not None:
        if not llama4.is_switched(experts):
            raise ValueError(f"call enable(model) first; {name} has Llama 4's own forward")
    elif (implementation := experts.config._experts_implementation) not in layers.FORWARDS:
        raise ValueError(
            'call enable(model) or model.set_experts_implementation("narrowgauge") first; '
            f"{name} uses {implementation!r}"
        )
    elif not layers.calls_interface(experts):
        raise ValueError(f"the forward of {name} bypasses transformers' experts interface")
    own = dict(experts.named_parameters(recurse=False))
    if (
        name.endswith("base_layer")
        or hasattr(experts, "parametrizations")
        or not own.keys() >= {*layout.stacks}
    ):
        raise ValueError(
            f"experts must be plain parameters to be split; {name} has adapters or parametrizations. "
            "Call get_peft_model after split_experts"
        )
    if any(isinstance(weight, DTensor) for weight in experts.parameters()):
        raise ValueError(f"split the experts once, and before fully_shard; {name} is already sharded")
    if len(experts.down_proj) % ranks:
        raise ValueError(
            f"the mesh's {ranks} ranks must divide the {len(experts.down_proj)} experts of {name}"
        )
