"""Split experts under transformers' Trainer, and so under TRL's trainers.

Trainer gives every weight to one FSDP2 over all ranks, but leaves alone a module that has its own. So the
experts get theirs first, over the ranks that hold the same ones. Clipping, saving and resuming then stay
Trainer's. Its own expert parallelism is of no use here: it cannot resume, and 5.17's shares one batch.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback

from narrowgauge import comm
from narrowgauge.comm.control import member_of
from narrowgauge.comm.members import DEFAULT_TIMEOUT
from narrowgauge.integrations.fsdp import gather_experts_in_fp8
from narrowgauge.integrations.fsdp.sharding import even_placement, reshard
from narrowgauge.integrations.transformers import layers
from narrowgauge.runtime.compat.modules import replacing_parameters
from narrowgauge.runtime.compat.versions import TESTED


@functools.cache
def install() -> None:
    """From now on, each new Trainer looks for split experts. Its callbacks are not told enough for that."""
    initialize = Trainer.__init__

    @functools.wraps(initialize)
    def initialize_and_adopt(trainer: Any, *args: Any, **keywords: Any) -> None:
        initialize(trainer, *args, **keywords)
        if split := [each for each in trainer.model.modules() if "_narrowgauge_split" in vars(each)]:
            _adopt(trainer, split)

    Trainer.__init__ = initialize_and_adopt  # type: ignore[method-assign, assignment]


def _adopt(trainer: Any, split: list[Any]) -> None:
    _check_releases()
    _check_settings(trainer)
    accelerator = trainer.accelerator
    # A model may go through several trainers.
    reshard(trainer.model)
    if unsharded := [experts for experts in split if not isinstance(experts, FSDPModule)]:
        meshes = dict.fromkeys(experts.down_proj.device_mesh for experts in unsharded)
        grids = {mesh: _grid_around(mesh) for mesh in meshes}
        for experts in unsharded:
            _shard(experts, grids[experts.down_proj.device_mesh], accelerator)
    # FSDP2 has put its own dimension in front of ours.
    groups = {experts.down_proj.device_mesh.get_group(1) for experts in split}
    for group in groups:
        # The others wait for as long as rank 0 takes to write a checkpoint.
        if member_of(group).timeout == DEFAULT_TIMEOUT:
            comm.configure(group, timeout=trainer.args.ddp_timeout)
    trainer.add_callback(_FaultCheck(groups))
    trainer.create_optimizer = functools.partial(_create_optimizer, trainer, trainer.create_optimizer)
    if hasattr(trainer.model, "peft_config"):
        accelerator.get_state_dict = functools.partial(_without_base, split, accelerator.get_state_dict)


def _check_releases() -> None:
    for name in filter(sys.modules.__contains__, ("transformers", "accelerate", "trl")):
        version, tested = sys.modules[name].__version__, TESTED[name]
        message = f"Trainer on split experts is tested with {name} {tested}; got {version}"
        if Version(version).release < Version(tested.oldest).release:
            raise RuntimeError(message)
        if version not in tested:
            warnings.warn(message, stacklevel=4)


def _check_settings(trainer: Any) -> None:
    """All ranks have the same, so all raise."""
    args, accelerator, needed = trainer.args, trainer.accelerator, "Trainer needs FSDP2 for split experts"
    kind = accelerator.distributed_type.value
    if kind != "FSDP":
        name = (
            "DDP" if kind.startswith("MULTI_") else {"DEEPSPEED": "DeepSpeed", "NO": "one process"}.get(kind)
        )
        raise ValueError(f"{needed}: pass fsdp=True, and run on GPUs under torchrun; got {name or kind}")
    plugin, parallelism = accelerator.state.fsdp_plugin, accelerator.parallelism_config
    if plugin.fsdp_version != 2:
        raise ValueError(f'{needed}: set "version" to 2 in fsdp_config; got FSDP{plugin.fsdp_version}')
    refused = {
        "cpu_ram_efficient_loading, as each rank loads its own experts": plugin.cpu_ram_efficient_loading,
        "FSDP's cpu_offload": isinstance(plugin.cpu_offload, CPUOffloadPolicy),
        "FSDP's ignored_modules": plugin.ignored_modules is not None,
        **{
            f"parallelism_config's {size}": getattr(parallelism, size, 1) > 1
            for size in ("dp_replicate_size", "tp_size", "cp_size", "sp_size")
        },
        f"{accelerator.mixed_precision} mixed precision": accelerator.mixed_precision not in ("no", "bf16"),
        "weights in float16": any(weight.dtype == torch.float16 for weight in trainer.model.parameters()),
        "even_batches=False, as all ranks must run each pass": not accelerator.even_batches,
        "auto_find_batch_size, as all ranks must run each pass": args.auto_find_batch_size,
        "use_liger_kernel, which replaces the experts' forward": args.use_liger_kernel,
        "model_init; pass the model": trainer.model_init is not None,
        "adapters from the model's add_adapter; use get_peft_model": getattr(
            trainer.model, "_hf_peft_config_loaded", False
        ),
    }
    if settings := [setting for setting, is_set in refused.items() if is_set]:
        raise ValueError(f"Trainer cannot run split experts with {'; nor with '.join(settings)}")


def _grid_around(mesh: DeviceMesh) -> DeviceMesh:
    """FSDP2 needs the experts' mesh to be a part of its own. The group stays, and so do its settings."""
    ranks, size = dist.get_world_size(), mesh.size()
    first = dist.get_rank() // size * size
    if ranks % size or mesh.mesh.tolist() != [*range(first, first + size)]:
        raise ValueError(
            f"Trainer needs experts that are split over equal runs of its {ranks} ranks, such as a mesh's "
            f"last dimension; got ranks {mesh.mesh.tolist()}"
        )
    grid = torch.arange(ranks, device="cpu").view(-1, size)
    replicas, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    groups = [replicas, mesh.get_group()]
    return DeviceMesh.from_group(groups, mesh.device_type, grid, mesh_dim_names=("expert_dp", "ep"))


def _shard(experts: Any, grid: DeviceMesh, accelerator: Any) -> None:
    plugin = accelerator.state.fsdp_plugin
    for name, weight in [*experts.named_parameters()]:
        own = weight.detach().to_local()
        # accelerate makes float32 masters through `.data`, which does not reach inside a DTensor.
        if weight.requires_grad and accelerator.mixed_precision != "no":
            own = own.float()
        placed = DTensor.from_local(own, grid["ep"], weight.placements)
        setattr(*layers.owner_of(experts, name), nn.Parameter(placed, weight.requires_grad))
    policy = plugin.mixed_precision_policy or MixedPrecisionPolicy()
    fully_shard(
        experts,
        mesh=grid["expert_dp"],
        reshard_after_forward=bool(plugin.reshard_after_forward),
        # For biases too: accelerate knows a parameter by its address, which an empty shard lacks.
        shard_placement_fn=functools.partial(even_placement, ranks=grid.size(0)),
        # The routing weights keep their dtype, as they do in a stock layer.
        mp_policy=MixedPrecisionPolicy(policy.param_dtype, policy.reduce_dtype, cast_forward_inputs=False),
    )
    # Their gradients are sums over the ranks that sent tokens, and Trainer wants the mean over all ranks.
    experts.set_gradient_divide_factor(grid.size())
    # gloo needs this. With one rank, it would make torch 2.11 divide twice.
    experts.set_force_sum_reduction_for_comms(grid.size(0) > 1)
    if _can_gather_in_fp8(experts, grid.size(0), policy):
        gather_experts_in_fp8(nn.ModuleDict({"experts": experts}))
    experts._narrowgauge_split = experts._narrowgauge_split._replace(fits_each_call=True)


def _can_gather_in_fp8(experts: Any, ranks: int, policy: MixedPrecisionPolicy) -> bool:
    """Where the layer would cast the gathered weights to those very blocks."""
    down = experts.down_proj
    return (
        experts.config._experts_implementation == layers.IMPLEMENTATIONS["fp8"]
        and policy.param_dtype == torch.bfloat16
        and down.requires_grad
        and down.shape[0] % down.device_mesh.size() == 0
        and ranks > 1
    )


def _create_optimizer(trainer: Any, create: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The optimizer of a stock run, so that each can resume from the other's checkpoints.

    If Trainer saw DTensors of our mesh, it would give up fused AdamW (5.17) or make more groups (5.27).
    """
    model = trainer.model
    reshard(model)
    plain = {
        weight: nn.Parameter(weight.to_local().detach().new_empty(()).expand(weight.shape))
        for weight in model.parameters()
        if isinstance(weight, DTensor) and weight.requires_grad
    }
    named = model.named_parameters(remove_duplicate=False)
    with replacing_parameters(model, {name: plain[weight] for name, weight in named if weight in plain}):
        optimizer = create(*args, **keywords)
    real: dict[Tensor, Tensor] = {stand_in: weight for weight, stand_in in plain.items()}
    for group in trainer.optimizer.param_groups:
        group["params"] = [real.get(weight, weight) for weight in group["params"]]
    return optimizer


def _without_base(split: list[Any], get_state_dict: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """To save an adapter, Trainer would gather all the experts on one host, only for PEFT to drop them."""

    def drop(experts: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        for name, weight in experts.named_parameters(recurse=False):
            if not weight.requires_grad:
                del state[prefix + name]

    with contextlib.ExitStack() as hooks:
        for experts in split:
            hooks.enter_context(experts.register_state_dict_post_hook(drop))
        return get_state_dict(*args, **keywords)


class _FaultCheck(TrainerCallback):
    """On symmetric memory a fault is raised by a later call, when its NaNs might be in the weights."""

    def __init__(self, groups: set[dist.ProcessGroup]) -> None:
        self._groups = groups

    def on_pre_optimizer_step(self, *args: Any, **keywords: Any) -> None:
        for group in self._groups:
            comm.check(group)

    on_evaluate = on_predict = on_pre_optimizer_step
