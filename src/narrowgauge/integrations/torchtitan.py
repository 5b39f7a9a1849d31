"""Run the routed experts of a torchtitan model through `moe.experts`.

torchrun -m torchtitan.train ... --override narrowgauge.integrations.torchtitan.fp8

The replacement keeps the stock children, so parameter names, initializers and sharding are torchtitan's own.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.config import derive, override
from torchtitan.models.common.moe import RoutedExperts

from narrowgauge.moe import Activation, experts
from narrowgauge.runtime.compat.views import reshape_result

__all__ = ["auto", "bf16", "fp8", "mxfp8", "nvfp4"]

# torchtitan 0.4 moved the weights into two grouped linears, `w13` and `w2`.
_HAS_GROUPED_LINEARS = "w13" in {field.name for field in dataclasses.fields(RoutedExperts.Config)}

# The fused call bypasses the stock module and its children. These are the classes that it stands in for,
# each with the fields of its config that we know of.
if _HAS_GROUPED_LINEARS:
    import torch_remat
    from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

    _CHILDREN = {"w13": [GroupedLinear], "w2": [GroupedLinear], "activation_fn": [SwiGLU, ClampedSwiGLU]}
    _SETTINGS = ["group_size", "in_features", "out_features", "num_linears", "swiglu_alpha", "swiglu_limit"]
else:
    from torchtitan.models.common.moe import GroupedExperts
    from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

    _CHILDREN = {"inner_experts": [GroupedExperts]}
    _SETTINGS = ["dim", "hidden_dim"]
_CHILDREN["token_dispatcher"] = [AllToAllTokenDispatcher, LocalTokenDispatcher]
_KNOWN_FIELDS = {*_CHILDREN, *_SETTINGS, "num_experts", "top_k", "param_init", "sharding_config"}


class _FusedRoutedExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        recipe: str
        exact: bool

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe, self.exact = config.recipe, config.exact
        self.activation = Activation()
        if _HAS_GROUPED_LINEARS and type(gate := config.activation_fn) is ClampedSwiGLU.Config:
            self.activation = Activation(limit=gate.swiglu_limit, alpha=gate.swiglu_alpha, up_offset=1.0)

    if _HAS_GROUPED_LINEARS:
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
            # One remat region stands in for both projections', and is saved only if both would be.
            recompute = any(linear.remat_should_recompute("grouped_mm") for linear in (self.w13, self.w2))
            region = torch_remat.region(self._run, self.remat_region_name("fused"), recompute=recompute)
            gate_up, down = _local(self.w13.weight).flatten(1, 2), _local(self.w2.weight)
            return region(x_TD, topk_scores_TK, topk_expert_ids_TK, gate_up, down)

        def _parallelize(self, parallelism_context: Any) -> None:
            _refuse_expert_parallelism(parallelism_context)
            super()._parallelize(parallelism_context)

    else:

        @functools.wraps(RoutedExperts.forward, assigned=())
        def forward(self, x: Tensor, scores: Tensor, expert_ids: Tensor, tokens_per_expert: Tensor) -> Tensor:
            inner = self.inner_experts
            # Tensor parallelism slices these along the intermediate width, and torchtitan sums the outputs.
            gate, up, down = _local(inner.w1_EFD), _local(inner.w3_EFD), _local(inner.w2_EDF)
            tokens = x.flatten(0, -2), scores.flatten(0, -2), expert_ids.flatten(0, -2)
            return reshape_result(self._run(*tokens, (gate, up), down), x.shape)

        def parallelize(self, parallel_dims: Any) -> None:
            _refuse_expert_parallelism(parallel_dims)
            super().parallelize(parallel_dims)

    def _run(
        self, x: Tensor, scores: Tensor, ids: Tensor, gate_up: Tensor | tuple[Tensor, Tensor], down: Tensor
    ) -> Tensor:
        if spmd_types.is_type_checking():
            raise ValueError("narrowgauge's operations have no SPMD types: turn debug.spmd_typechecking off.")
        if down.shape[0] != (count := self.token_dispatcher.num_experts):
            raise ValueError(
                f"narrowgauge needs all {count} experts on each rank, got {down.shape[0]}. "
                "Turn expert parallelism off, and apply FSDP to routed_experts or a module above it."
            )
        options: dict[str, Any] = {"recipe": self.recipe, "exact": self.exact, "activation": self.activation}
        # Stock experts compute in bf16 whatever the dtype of the model.
        with torch.autocast(x.device.type, torch.bfloat16):
            return experts(x, ids, scores, gate_up, down, **options).to(x.dtype)


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _refuse_expert_parallelism(degrees: Any) -> None:
    if degrees.ep_enabled:
        raise ValueError(
            "narrowgauge's override does not support expert parallelism: it needs "
            f"parallelism.expert_parallel_degree 1, got {degrees.ep}."
        )


def _fuse(config: RoutedExperts.Config, recipe: str, exact: bool) -> RoutedExperts.Config:
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be true or false; got {exact!r}")
    _require_stock(config, [RoutedExperts])
    for name, stock in _CHILDREN.items():
        _require_stock(getattr(config, name), stock)
    return derive(config, _FusedRoutedExperts.Config, recipe=recipe, exact=exact)


def _require_stock(config: Any, stock: list[Any]) -> None:
    """The fused call would drop whatever a subclass adds, or a field that we do not know turns on."""
    refusal = "narrowgauge's override replaces only torchtitan's stock SwiGLU experts"
    if not any(type(config) is part.Config for part in stock):
        needed = " or ".join(part.Config.__qualname__ for part in stock)
        raise ValueError(
            f"{refusal}: it needs {needed}, got {type(config).__qualname__}. "
            "Remove the override, or whatever selects that class."
        )
    for field in dataclasses.fields(config):
        if field.name not in _KNOWN_FIELDS and (value := getattr(config, field.name)) != field.default:
            raise ValueError(
                f"{refusal}: it needs {type(config).__qualname__} without {field.name}, "
                f"got a {type(value).__qualname__} there. Remove the override, or whatever sets that field."
            )


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in bf16")
def bf16(config: RoutedExperts.Config, *, exact: bool = False) -> RoutedExperts.Config:
    return _fuse(config, "bf16", exact)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in FP8")
def fp8(config: RoutedExperts.Config, *, exact: bool = False) -> RoutedExperts.Config:
    return _fuse(config, "fp8", exact)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in MXFP8")
def mxfp8(config: RoutedExperts.Config, *, exact: bool = False) -> RoutedExperts.Config:
    return _fuse(config, "mxfp8", exact)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in NVFP4")
def nvfp4(config: RoutedExperts.Config, *, exact: bool = False) -> RoutedExperts.Config:
    return _fuse(config, "nvfp4", exact)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in bf16 or FP8, by shape")
def auto(config: RoutedExperts.Config, *, exact: bool = False) -> RoutedExperts.Config:
    return _fuse(config, "auto", exact)
