"""The trainer of one rank among several. Together they take the step that one trainer would.

The experts are spread by expert parallelism, and then everything by FSDP2.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import Qwen3MoeForCausalLM

from narrowgauge import comm
from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import ceil_div
from narrowgauge.integrations.fsdp import gather_experts_in_fp8, placement, use_narrow_collectives
from narrowgauge.integrations.transformers import split_experts
from narrowgauge.optim import clip_grad_norm_
from narrowgauge.train.model import Predictor, balancing_loss_part
from narrowgauge.train.parallelism import Parallelism
from narrowgauge.train.settings import Settings
from narrowgauge.train.trainer import Trainer


class ShardedTrainer(Trainer):
    """Every rank is given the whole batch, and gets the whole batch's results."""

    def __init__(
        self, settings: Settings, device: torch.device, parallelism: Parallelism, *, gpu_is_shared: bool
    ) -> None:
        self._parallelism, self._ranks, self._gpu_is_shared = parallelism, parallelism.ranks, gpu_is_shared
        super().__init__(settings, device)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def validate(self, batches: Iterable[Tensor]) -> float:
        sums, tokens = [], 0
        for batch in batches:
            own = self._own_sequences(batch)
            # A rank with no share of the last batch must still take part in the collectives.
            losses, _ = self._forward(self._predict, own if len(own) else batch[:1])
            sums.append(losses.sum() * min(len(own), 1))
            tokens += batch[:, 1:].numel()
        # FSDP2 keeps the root's parameters gathered for a backward pass.
        self._root.reshard()
        return self._sum(torch.stack(sums).sum()).item() / tokens

    def check(self) -> None:
        for group in self._meshes.groups:
            comm.check(group)
        # One group's fault reaches the others as NaN, which they would take for divergence.
        self._ranks.barrier()

    def _shard(self, model: Qwen3MoeForCausalLM) -> None:
        self._root: Any = Predictor(model)
        self._meshes = _shard_model(
            self._root, self._settings, self._parallelism, self._device, gpu_is_shared=self._gpu_is_shared
        )

    def _prepare(self) -> Callable[..., Any]:
        if self._settings.compile:
            # The parts between FSDP2's hooks and transformers', neither of which the compiler can follow.
            for layer in self._root.model.model.layers:
                norms = (layer.input_layernorm, layer.post_attention_layernorm)
                for part in (*norms, layer.self_attn, layer.mlp.experts):
                    part.forward = torch.compile(part.forward, fullgraph=True)
        return self._root

    def _differentiate(self, batch: Tensor) -> Tensor:
        config, tokens = self._settings.config, batch[:, 1:].numel()
        losses, router_logits = self._forward(self._predict, self._own_sequences(batch))
        loss = losses.sum() / tokens
        balancing = balancing_loss_part(router_logits, config.top_k, tokens, self._sum)
        (loss + config.balancing_weight * balancing).backward()
        gradient_norm = clip_grad_norm_(self._names, config.max_gradient_norm)
        return torch.stack([self._sum(loss.detach()), gradient_norm])

    def _own_sequences(self, batch: Tensor) -> Tensor:
        return batch.tensor_split(self._ranks.size)[self._ranks.rank]

    def _sum(self, x: Tensor) -> Tensor:
        return comm.all_reduce(x, group=self._meshes.world.get_group())


class _Meshes(NamedTuple):
    world: DeviceMesh
    # Consecutive ranks, which hold different experts and exchange tokens.
    experts: DeviceMesh
    # The ranks that hold shards of the same experts.
    expert_shards: DeviceMesh

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        return [mesh.get_group() for mesh in self if mesh.size() > 1]


def _shard_model(
    root: Predictor,
    settings: Settings,
    parallelism: Parallelism,
    device: torch.device,
    *,
    gpu_is_shared: bool,
) -> _Meshes:
    """Afterwards each weight is on one rank only, with the gradient of the sum of all ranks' losses."""
    meshes = _build_meshes(parallelism, device)
    config, wire = settings.config, parallelism.fsdp_wire
    if meshes.experts.size() > 1:
        split_experts(root.model, meshes.experts)
        sequences = ceil_div(config.batch_size, parallelism.ranks.size)
        comm.configure(meshes.experts.get_group(), max_tokens=sequences * config.sequence_length)
    # torch's grouped GEMM ignores autocast, so transformers' experts are gathered in bf16.
    _apply_fsdp(root, meshes, experts_in_bf16=settings.experts == "grouped_mm" and device.type == "cuda")
    if (
        wire == settings.recipe == "fp8"
        and settings.experts == "narrowgauge"
        and meshes.expert_shards.size() > 1
    ):
        gather_experts_in_fp8(root)
    if wire or gpu_is_shared:
        use_narrow_collectives(root, all_gather=wire, reduce_scatter=wire)
        _share_multiprocessors(meshes, device)
    return meshes


def _build_meshes(parallelism: Parallelism, device: torch.device) -> _Meshes:
    size, split = parallelism.ranks.size, parallelism.expert_ranks
    world = init_device_mesh(device.type, (size,), mesh_dim_names=("world",))
    grid = init_device_mesh(device.type, (size // split, split), mesh_dim_names=("expert_shards", "experts"))
    return _Meshes(world, grid["experts"], grid["expert_shards"] if split > 1 else world)


def _apply_fsdp(root: Predictor, meshes: _Meshes, *, experts_in_bf16: bool) -> None:
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if experts_in_bf16 else None, torch.float32, cast_forward_inputs=False
    )
    place = functools.partial(placement, ranks=meshes.expert_shards.size())
    left_whole: set[nn.Parameter] = set()
    layer: Any
    for layer in root.model.model.layers:
        experts = layer.mlp.experts
        if meshes.expert_shards.size() == 1:
            # FSDP2 over one rank would only copy them.
            left_whole.update(experts.parameters())
        elif meshes.experts.size() > 1 or experts_in_bf16:
            fully_shard(experts, mesh=meshes.expert_shards, shard_placement_fn=place, mp_policy=policy)
        fully_shard(layer, mesh=meshes.world, shard_placement_fn=place, ignored_params=left_whole)
    fully_shard(root, mesh=meshes.world, ignored_params=left_whole)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            # Each rank's loss is its part of the whole, so gradients add up on both meshes alike.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _share_multiprocessors(meshes: _Meshes, device: torch.device) -> None:
    """FSDP2's collectives run beside the experts', and kernels that wait for peers must all fit at once."""
    if device.type == "cuda" and meshes.experts.size() > 1:
        quarter = max(multiprocessors(device) // 4, 1)
        for mesh, quarters in ((meshes.world, 1), (meshes.expert_shards, 1), (meshes.experts, 2)):
            comm.configure(mesh.get_group(), max_sms=quarters * quarter)
