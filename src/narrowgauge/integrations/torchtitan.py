"""Run the routed experts of a torchtitan model through `moe.experts`.

torchrun -m torchtitan.train ... --override.imports narrowgauge.integrations.torchtitan.fp8
"""

import functools
from dataclasses import dataclass

import spmd_types
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.config import derive, override
from torchtitan.distributed import ParallelDims
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from narrowgauge.moe import experts

__all__ = ["bf16", "fp8", "mxfp8", "nvfp4"]


class _FusedRoutedExperts(RoutedExperts):
    """Keeps the stock children, so parameter names, initializers and sharding are torchtitan's own."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        recipe: str

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe = config.recipe

    # torchtitan finds each input's sharding by its name in the stock signature.
    @functools.wraps(RoutedExperts.forward, assigned=())
    def forward(self, x: Tensor, scores: Tensor, expert_ids: Tensor, tokens_per_expert: Tensor) -> Tensor:
        if spmd_types.is_type_checking():
            raise ValueError("narrowgauge's operations have no SPMD types: drop --debug.spmd_typechecking.")
        inner = self.inner_experts
        # Tensor parallelism slices these along the intermediate width, and torchtitan sums the outputs.
        gate, up, down = _local(inner.w1_EFD), _local(inner.w3_EFD), _local(inner.w2_EDF)
        if gate.shape[0] != inner.num_experts:
            raise ValueError(
                f"narrowgauge needs all {inner.num_experts} experts on each rank, got {gate.shape[0]}. "
                "Turn expert parallelism off, and apply FSDP to a module above inner_experts."
            )
        tokens = x.flatten(0, -2), expert_ids.flatten(0, -2), scores.flatten(0, -2)
        # Stock experts compute in bf16 whatever the dtype of the model.
        with torch.autocast(x.device.type, torch.bfloat16):
            out = experts(*tokens, (gate, up), down, recipe=self.recipe)
        return out.to(x.dtype).view(x.shape)

    def parallelize(self, parallel_dims: ParallelDims) -> None:
        if parallel_dims.ep_enabled:
            raise ValueError(
                "narrowgauge's override does not support expert parallelism: it needs "
                f"--parallelism.expert_parallel_degree 1, got {parallel_dims.ep}."
            )
        super().parallelize(parallel_dims)


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _fuse(config: RoutedExperts.Config, recipe: str) -> RoutedExperts.Config:
    _require_stock(config, RoutedExperts)
    _require_stock(config.inner_experts, GroupedExperts)
    _require_stock(config.token_dispatcher, AllToAllTokenDispatcher, LocalTokenDispatcher)
    return derive(config, _FusedRoutedExperts.Config, recipe=recipe)


def _require_stock(config: object, *stock: type[RoutedExperts]) -> None:
    """The fused call bypasses these parts, so it would drop whatever a subclass adds."""
    if not any(type(config) is part.Config for part in stock):
        needed = " or ".join(part.Config.__qualname__ for part in stock)
        raise ValueError(
            f"narrowgauge's override replaces only torchtitan's stock SwiGLU experts: it needs {needed}, "
            f"got {type(config).__qualname__}. Remove the override, or whatever selects that class."
        )


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in bf16")
def bf16(config: RoutedExperts.Config) -> RoutedExperts.Config:
    return _fuse(config, "bf16")


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in FP8")
def fp8(config: RoutedExperts.Config) -> RoutedExperts.Config:
    return _fuse(config, "fp8")


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in MXFP8")
def mxfp8(config: RoutedExperts.Config) -> RoutedExperts.Config:
    return _fuse(config, "mxfp8")


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in NVFP4")
def nvfp4(config: RoutedExperts.Config) -> RoutedExperts.Config:
    return _fuse(config, "nvfp4")
