"""Each rank casts its own shard of the experts, and FSDP2 gathers the FP8 blocks.

The sharded parameters stay plain DTensors, so optimizers and checkpoints see nothing new.
"""

import functools
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowgauge.gemm.precast import Precast
from narrowgauge.gemm.weights import assert_unchanged, sample
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.fsdp.sharding import sharded_modules
from narrowgauge.moe import MoE
from narrowgauge.quant import quantize
from narrowgauge.quant.frozen import NATIVE
from narrowgauge.runtime.compat.eager import version_of
from narrowgauge.runtime.compat.fsdp import ShardedParam, param_groups


def gather_experts_in_fp8(module: nn.Module) -> list[str]:
    """Make FSDP2 gather routed experts as the FP8 blocks that the GEMMs read. Returns those weights' names.

    Call it on all ranks, after `fully_shard` and before the first forward pass. It takes the weights of
    `MoE`, and the stacks of matrices under any module with "experts" in its name, but for adapters.
    A weight that cannot be gathered so is gathered as before, with a warning that says why.
    """
    cost = "gather_experts_in_fp8 does nothing: FSDP2 gathers the experts at full width"
    groups, names = param_groups(sharded_modules(module), cost=cost), _expert_weights(module)
    if not names:
        raise ValueError(f"module must hold routed experts; got a {type(module).__name__} without any")
    found = {
        names[own.parameter]: own for group in groups for own in group.params() if own.parameter in names
    }
    if late := [name for name, own in found.items() if own.has_been_gathered]:
        raise RuntimeError(f"gather_experts_in_fp8 must come before the first gather; {late[0]} has had one")
    switched = []
    for name, own in found.items():
        if (reason := _obstacle(own)) is not None:
            # Without the layer's number, so that Python shows it once.
            warnings.warn(f"{name.rpartition('.')[2]} is gathered at full width: {reason}", stacklevel=2)
        elif own.ranks > 1:
            own.gather_through(_CastShard())
            switched.append(name)
    return switched


def _expert_weights(module: nn.Module) -> dict[Tensor, str]:
    ours = {own for each in module.modules() if isinstance(each, MoE) for own in (each.gate_up, each.down)}
    return {
        parameter: name
        for name, parameter in module.named_parameters()
        if parameter in ours or (parameter.dim() > 2 and "experts" in name and "lora" not in name)
        if not is_frozen(parameter)
    }


def _obstacle(own: ShardedParam) -> str | None:
    """Every rank finds the same."""
    if own.ranks == 1:
        return None
    if own.dim != 0:
        return f"it is sharded along dimension {own.dim}, and not by expert"
    if own.shape[0] % own.ranks:
        return f"the {own.ranks} ranks do not divide its {own.shape[0]} experts"
    if own.is_offloaded:
        return "it is offloaded to the CPU"
    if own.reshards_to_fewer:
        return "reshard_after_forward is a number"
    return "its tensor subclass gathers itself" if own.has_other_extension else None


class _Cast(NamedTuple):
    codes: Tensor
    scale: Tensor
    source: Hashable
    sample: Tensor


class _CastShard:
    """An `AllGatherExtension`. Its cast serves all of a step's gathers, forward and backward."""

    def __init__(self) -> None:
        self.cast: _Cast | None = None
        _all_shards().add(self)

    def count_bytes(self, shard: Tensor) -> int:
        return Precast.count_bytes(shard.shape)

    def before(self, shard: Tensor, parameter: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        stack = shard.flatten(0, -3)
        stream = torch.cuda.current_stream(shard.device) if shard.is_cuda else None
        source = (shard.data_ptr(), version_of(shard), version_of(parameter), dtype, stream)
        # A CUDA graph would replay with one cast for ever.
        is_captured = shard.is_cuda and torch.cuda.is_current_stream_capturing()
        if self.cast is not None and self.cast.source == source and not is_captured:
            assert_unchanged(stack, self.cast.sample, "between two of FSDP2's gathers")
            return self.cast.codes, self.cast.scale
        # Rounded first, as the weights that FSDP2 would otherwise hand to the layer.
        q = quantize(stack.to(dtype), NATIVE)
        cast = _Cast(q.data.view(torch.uint8), q.scale.contiguous(), source, sample(stack).clone())
        self.cast = None if is_captured else cast
        return cast.codes, cast.scale

    def after(self, gathered: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        codes, scale = gathered
        return Precast(codes.view(*shape), scale.view(*shape[:-2], *scale.shape[1:]), dtype)


@functools.cache
def _all_shards() -> weakref.WeakSet[_CastShard]:
    """Fused optimizers change parameters without changing their version, so any step drops every cast."""
    shards: weakref.WeakSet[_CastShard] = weakref.WeakSet()

    def drop_casts(*_: object) -> None:
        for shard in shards:
            shard.cast = None

    register_optimizer_step_post_hook(drop_casts)
    return shards
