"""torchtitan 0.4: the weights are in two grouped linears, and checkpointing goes by named remat regions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch_remat
from torch import Tensor
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from narrowgauge.core.dtensors import to_local
from narrowgauge.integrations.torchtitan.layer import FusedBase, Weights, from_gpt_oss
from narrowgauge.moe import Activation


class FusedRoutedExperts(FusedBase):
    SETTINGS = ("group_size", "in_features", "out_features", "num_linears", "swiglu_alpha", "swiglu_limit")
    PLAIN_DISPATCHERS = (AllToAllTokenDispatcher, LocalTokenDispatcher)

    @dataclass(kw_only=True, slots=True)
    class Config(FusedBase.Config):
        pass  # A config builds the class that it is defined in.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.activation = Activation()
        if type(gate := config.activation_fn) is ClampedSwiGLU.Config:
            self.activation = Activation(limit=gate.swiglu_limit, alpha=gate.swiglu_alpha, up_offset=1.0)

    @staticmethod
    def stock_children() -> dict[str, list[Any]]:
        linears = [GroupedLinear, *from_gpt_oss("GptOssGroupedLinear")]
        return {"w13": linears, "w2": linears, "activation_fn": [SwiGLU, ClampedSwiGLU]}

    # torchtitan finds each input's sharding by its name.
    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,  # Stock experts compute padding like any token, too.
    ) -> Tensor:
        gate_up, down = to_local(self.w13.weight).flatten(1, 2), to_local(self.w2.weight)
        weights = Weights(gate_up, None, down, _bias(self.w13), _bias(self.w2))
        return self._route(x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E, weights)

    def _region(self, run: Callable[..., Tensor], *, communicates: bool) -> Callable[..., Tensor]:
        """One region stands in for several. If it holds the exchanges, it is their policy that counts."""
        if communicates:
            recompute = any(map(self.token_dispatcher.remat_should_recompute, ("dispatch", "combine")))
        else:
            recompute = any(linear.remat_should_recompute("grouped_mm") for linear in (self.w13, self.w2))
        return torch_remat.region(run, self.remat_region_name("fused"), recompute=recompute)

    def _parallelize(self, parallelism_context: Any) -> None:
        self._check_degrees(parallelism_context)
        super()._parallelize(parallelism_context)


def _bias(linear: GroupedLinear) -> Tensor | None:
    return to_local(linear.bias).flatten(1) if hasattr(linear, "bias") else None
