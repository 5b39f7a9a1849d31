"""torchtitan 0.3: the weights are in `inner_experts`, and selective checkpointing goes by a list of ops."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.distributed.activation_checkpoint import SelectiveAC
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from narrowgauge.core.dtensors import to_local
from narrowgauge.integrations.torchtitan.layer import FusedBase, Weights, from_gpt_oss
from narrowgauge.moe import Activation
from narrowgauge.runtime.compat.views import reshape_result

_GPT_OSS_ALPHA = 1.702  # Its config has no field for it.
_stock_save_ops = SelectiveAC.get_save_ops


class FusedRoutedExperts(FusedBase):
    SETTINGS = ("dim", "hidden_dim", "swiglu_limit")
    PLAIN_DISPATCHERS = (AllToAllTokenDispatcher, LocalTokenDispatcher)

    @dataclass(kw_only=True, slots=True)
    class Config(FusedBase.Config):
        pass  # A config builds the class that it is defined in.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.is_gpt_oss = type(self.inner_experts) is not GroupedExperts
        self.activation = Activation()
        if self.is_gpt_oss:
            limit = config.inner_experts.swiglu_limit
            self.activation = Activation(interleaved=True, limit=limit, alpha=_GPT_OSS_ALPHA, up_offset=1.0)

    @staticmethod
    def stock_children() -> dict[str, list[Any]]:
        return {"inner_experts": [GroupedExperts, *from_gpt_oss("GptOssGroupedExperts")]}

    # torchtitan finds each input's sharding by its name in the stock signature.
    @functools.wraps(RoutedExperts.forward, assigned=())
    def forward(self, x: Tensor, scores: Tensor, expert_ids: Tensor, tokens_per_expert: Tensor) -> Tensor:
        tokens = x.flatten(0, -2), scores.flatten(0, -2), expert_ids.flatten(0, -2)
        return reshape_result(self._route(*tokens, tokens_per_expert, self._weights()), x.shape)

    def _weights(self) -> Weights:
        """Tensor parallelism alone slices the width, and torchtitan sums the outputs."""
        inner = self.inner_experts
        if not self.is_gpt_oss:
            return Weights(to_local(inner.w1_EFD), to_local(inner.w3_EFD), to_local(inner.w2_EDF))
        gate_up, down = to_local(inner.mlp1_weight_EGD), to_local(inner.mlp2_weight_EDF)
        return Weights(gate_up, None, down, to_local(inner.mlp1_bias_EG), _share_of_bias(inner.mlp2_bias_ED))

    def parallelize(self, parallel_dims: Any) -> None:
        self._check_degrees(parallel_dims)
        super().parallelize(parallel_dims)
        if self.dispatch == "narrow" and parallel_dims.ep_enabled:
            # An override cannot reach the policy, which the trainer builds next.
            SelectiveAC.get_save_ops = _save_ops


def _share_of_bias(bias: Tensor) -> Tensor:
    """As in stock, each tensor-parallel rank adds its share of down's bias, and gets the whole gradient."""
    if not isinstance(bias, DTensor) or "tp" not in (names := bias.device_mesh.mesh_dim_names or ()):
        return to_local(bias)
    whole = bias.to_local()
    return whole.detach() / bias.device_mesh.size(names.index("tp")) + (whole - whole.detach())


def _save_ops(policy: SelectiveAC) -> set[Any]:
    """The stock list saves each exchange, so that backward repeats none. Ours are inside these two."""
    ours = torch.ops.narrowgauge
    return {*_stock_save_ops(policy), ours.plan_dispatch.default, ours.experts.default}
