"""Megatron's two kinds of experts, with another forward pass.

Each keeps its stock parameters, one for each expert, and stacks them in every call. Stacked parameters would
save that copy, but Megatron's Muon passes over all but matrices, and its distributed optimizer saves its
state by offset in a flat buffer: with any other order of parameters, a checkpoint would load, scrambled.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from narrowgauge.integrations.megatron.settings import activation_of, check_settings
from narrowgauge.moe import sorted_experts


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Experts(nn.Module):
    """It comes before a stock class, whose constructor it calls."""

    config: TransformerConfig

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *args: Any,
        recipe: str,
        exact: bool,
        **keywords: Any,
    ) -> None:
        check_settings(config, recipe)
        super().__init__(num_local_experts, config, *args, **keywords)
        self.recipe, self.exact, self.activation = recipe, exact, activation_of(config)
        # Megatron waits for a parameter's all-gather in a hook of the module that owns it. So the linear
        # layers are still called, and return their parameters.
        for name in ("linear_fc1", "linear_fc2"):
            for linear in self._linears(name):
                linear.forward = partial(self._read, linear, config.add_bias_linear)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        fc1, fc2 = self._projection("linear_fc1"), self._projection("linear_fc2")
        on_input = self.config.moe_apply_probs_on_input
        if on_input:
            rows = (probs.unsqueeze(-1) * rows).to(rows.dtype)
        out = sorted_experts(
            rows,
            _offsets(tokens_per_expert, rows.device),
            fc1.weight,
            fc2.weight,
            row_weights=None if on_input else probs.float(),
            recipe=self.recipe,
            exact=self.exact,
            activation=self.activation,
            gate_up_bias=fc1.bias,
            down_bias=fc2.bias,
        )
        return out, None

    def extra_repr(self) -> str:
        return f"recipe={self.recipe!r}, exact={self.exact}, {self.activation}"

    def _linears(self, name: str) -> Sequence[Any]:
        raise NotImplementedError

    @staticmethod
    def _read(linear: Any, has_bias: bool) -> _Projection:
        raise NotImplementedError

    def _projection(self, name: str) -> _Projection:
        raise NotImplementedError


class NarrowSequentialMLP(_Experts, SequentialMLP):
    local_experts: nn.ModuleList

    def _linears(self, name: str) -> Sequence[Any]:
        return [_stock(getattr(expert, name), name) for expert in self.local_experts]

    @staticmethod
    def _read(linear: Any, has_bias: bool) -> _Projection:
        return _Projection(linear.weight, linear.bias if has_bias else None)

    def _projection(self, name: str) -> _Projection:
        return _stack([linear() for linear in self._linears(name)])


class NarrowGroupedMLP(_Experts, TEGroupedMLP):
    def _linears(self, name: str) -> Sequence[Any]:
        return [_stock(getattr(self, name), name)]

    @staticmethod
    def _read(linear: Any, has_bias: bool) -> _Projection:
        return _stack(
            [
                _Projection(getattr(linear, f"weight{i}"), getattr(linear, f"bias{i}") if has_bias else None)
                for i in range(linear.num_gemms)
            ]
        )

    def _projection(self, name: str) -> _Projection:
        return self._linears(name)[0]()


# Ours are here too, so that a spec can be given another recipe.
REPLACEMENTS: dict[Any, type] = {
    SequentialMLP: NarrowSequentialMLP,
    NarrowSequentialMLP: NarrowSequentialMLP,
    TEGroupedMLP: NarrowGroupedMLP,
    NarrowGroupedMLP: NarrowGroupedMLP,
}


def _stock(linear: nn.Module, name: str) -> nn.Module:
    """Adapters and quantizers wrap or subclass a built model's layers, so every call asks again."""
    if type(linear) not in (
        tensor_parallel.ColumnParallelLinear,
        tensor_parallel.RowParallelLinear,
        transformer_engine.TEColumnParallelLinear,
        transformer_engine.TERowParallelLinear,
        transformer_engine.TEColumnParallelGroupedLinear,
        transformer_engine.TERowParallelGroupedLinear,
    ):
        raise ValueError(
            f"the experts' {name} must be one of Megatron's own linear layers; got {type(linear).__name__}, "
            "whose forward pass narrowgauge would skip. Leave the experts out of whatever put it there."
        )
    return linear


def _stack(experts: Sequence[_Projection]) -> _Projection:
    biases = [each.bias for each in experts if each.bias is not None]
    return _Projection(
        torch.stack([each.weight for each in experts]), torch.stack(biases) if biases else None
    )


def _offsets(counts: Tensor, device: torch.device) -> Tensor:
    """Dispatchers leave the counts on the device or on the host. Neither way waits for the device."""
    if counts.device != device and len(sizes := set(counts.tolist())) == 1:
        # Experts padded to their capacity may be in a CUDA graph, which cannot copy from the host.
        return torch.arange(1, len(counts) + 1, dtype=torch.int32, device=device) * sizes.pop()
    return counts.cumsum(0, dtype=torch.int32).to(device, non_blocking=True)
