"""Where FSDP2 should cut stacks of experts, and which modules it has sharded."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from narrowgauge.core.dtensors import to_local
from narrowgauge.core.errors import check_integer, check_tensor
from narrowgauge.integrations.frozen import is_frozen


def placement(parameter: Tensor, *, ranks: int | None = None) -> Shard:
    """For `fully_shard`'s `shard_placement_fn`: cut a stack of matrices along its first even dimension.

    FSDP2 pads dimension 0 to a multiple of the ranks, so each rank would store a whole stack of one.
    Whole experts come first, as they save Muon an exchange. Other parameters, and frozen narrow ones, are
    cut as by default.

    Args:
        ranks: How many shards FSDP2 makes. By default the world's ranks, less the factor that a DTensor's
            own mesh takes; what that many divide, fewer shards of a sub-mesh divide too.
    """
    check_tensor("parameter", parameter, None)
    if ranks is None:
        ranks = dist.get_world_size() // (
            parameter.device_mesh.size() if isinstance(parameter, DTensor) else 1
        )
    check_integer("ranks", ranks, 1)
    return even_placement(parameter, ranks) if parameter.dim() == 3 else Shard(0)


def even_placement(parameter: Tensor, ranks: int) -> Shard:
    """Along the first dimension that the ranks divide, if any. A frozen weight is cut only by rows."""
    shape = to_local(parameter).shape
    even = [dim for dim, size in enumerate(shape) if size % ranks == 0]
    return Shard(even[0] if even and not is_frozen(parameter) else 0)


def sharded_modules(module: nn.Module) -> list[FSDPModule]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module; got {type(module).__name__}")
    sharded = [each for each in module.modules() if isinstance(each, FSDPModule)]
    if not sharded:
        raise ValueError(
            f"module must have been through fully_shard; got a {type(module).__name__} that has not"
        )
    return list(sharded)


def reshard(model: nn.Module) -> None:
    """After an evaluation, some modules still hold gathered parameters in place of their own."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
