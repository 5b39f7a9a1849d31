"""PEFT's LoRA modules, changed to hand their factors to our layers and to merge into no frozen weight.

We only swap the class of PEFT's own instances, so names, state, files and switches stay PEFT's.
"""

from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from narrowgauge.core.errors import printable
from narrowgauge.gemm.lora import DenseFactors
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import layers, llama4
from narrowgauge.integrations.transformers.freezing import FrozenLinear
from narrowgauge.runtime.compat.modules import has_hooks
from narrowgauge.runtime.tracing import autocast_dtype

_PROJECTIONS = {"gate_up_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


class ParamWrapper(lora.ParamWrapper):
    """PEFT's adds BA to the weight before each call. It finds its wrappers by this name."""

    lora_A: Any
    lora_B: Any
    is_llama4: bool

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = active_adapters(self)
        if not names or "adapter_names" in kwargs:
            return super().forward(x, *args, **kwargs)
        # `set_experts_implementation` may have switched the others back.
        is_switched = self.is_llama4 or _innermost(self).config._experts_implementation in layers.FORWARDS
        if not is_switched or not _are_plain(self, names):
            if is_frozen(self.get_param()):
                raise ValueError(
                    f"adapters on the frozen {self.parameter_name} must be plain LoRA, and its experts must "
                    f"run through narrowgauge; got {printable(', '.join(names))}"
                )
            return super().forward(x, *args, **kwargs)

        # Wrappers nest, and all share the outermost one's scale.
        scale = kwargs.setdefault("lora_scale", _constant_scale(self.scaling[names[0]]))
        pairs = [self._factors(name, scale) for name in names]
        a, b = pairs[0]
        if len(pairs) > 1:
            a, b = torch.cat([a for a, _ in pairs], dim=1), torch.cat([b for _, b in pairs], dim=2)
        if self.is_llama4:
            # It stores (inputs, outputs) without telling PEFT, whose A therefore faces the outputs.
            a, b = b.mT, a.mT
        kwargs["lora"] = {**kwargs.get("lora", {}), _PROJECTIONS[self.parameter_name]: (a, b)}
        return self.base_layer(x, *args, **kwargs)

    def _factors(self, name: str, scale: float) -> tuple[Tensor, Tensor]:
        """Views, (E, r, in) and (E, out, r). PEFT's `get_delta_factors` would also cast them."""
        a, b = _rescale(self.lora_A[name].weight, self.scaling[name], scale), self.lora_B[name].weight
        experts = self.num_experts
        return a.view(experts, -1, a.shape[1]), b.view(b.shape[0], -1, experts).permute(2, 0, 1)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        _refuse_frozen(self)
        super().merge(*args, **kwargs)


class Linear(lora.Linear):
    """On a frozen dense layer. PEFT's adapter is a dozen autograd nodes, for which the GPU waits."""

    base_layer: Any
    lora_A: Any
    lora_B: Any

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = active_adapters(self)
        is_bf16 = (autocast_dtype(x.device) or x.dtype) == torch.bfloat16
        if len(names) != 1 or args or kwargs or not is_bf16 or not _are_plain(self, names):
            return super().forward(x, *args, **kwargs)
        base, a, b = self.base_layer, self.lora_A[names[0]], self.lora_B[names[0]]
        # A and B are not called, and the base's hooks would take the adapted output for its own.
        if not (_is_bare(a) and _is_bare(b) and type(base) is FrozenLinear) or has_hooks(base):
            return super().forward(x)
        scale = _constant_scale(scaling := self.scaling[names[0]])
        factors = DenseFactors(_rescale(a.weight, scaling, scale), b.weight, scale)
        return base(x.bfloat16(), factors)


class LoraModel(lora.LoraModel):
    def _check_merge_allowed(self) -> None:
        """Before the first layer is merged, so that a refusal changes nothing."""
        super()._check_merge_allowed()
        for module in self.model.modules():
            if isinstance(module, BaseTunerLayer):
                _refuse_frozen(module)


def take(module: nn.Module, wrapped: Any) -> None:
    """`module` may be in the middle of its `__init__`, and not yet hold `wrapped`."""
    if isinstance(module, PeftModel):
        # DDP must leave frozen weights alone, and knows them by their names, which PEFT has just changed.
        if names := [name for name, weight in wrapped.named_parameters("base_model") if is_frozen(weight)]:
            vars(module)[_DDP_IGNORES] = sorted({*getattr(wrapped, _DDP_IGNORES, ()), *names})
    elif type(module) is lora.LoraModel and any(map(is_frozen, wrapped.parameters())):
        module.__class__ = LoraModel
    elif type(module) is lora.Linear and isinstance(wrapped, FrozenLinear):
        module.__class__ = Linear
    elif (
        type(module) is lora.ParamWrapper
        and module.parameter_name in _PROJECTIONS
        and _is_switched(_innermost(wrapped))
        and layers.runs_class_forward(module)
    ):
        module.__class__ = ParamWrapper
        vars(module)["is_llama4"] = llama4.is_switched(_innermost(wrapped))
        if "_old_forward" in vars(module):
            # accelerate's hooks keep the bound method that they found.
            vars(module)["_old_forward"] = ParamWrapper.forward.__get__(module)


def take_all(model: nn.Module) -> dict[nn.Module, str]:
    reasons: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, lora.LoraModel):
            take(module, module.model)
        elif isinstance(module, BaseTunerLayer) and _is_switched(experts := _innermost(module)):
            take(module, module.base_layer)
            reasons[experts] = reasons.get(experts) or _why_not_fused(module)
    return reasons


def _why_not_fused(wrapper: Any) -> str:
    target = getattr(wrapper, "parameter_name", "the experts")
    if isinstance(wrapper, ParamWrapper):
        is_known = _are_plain(wrapper, list(wrapper.lora_A))
    else:
        # A bias is small, so PEFT's own way is as good as any.
        is_known = target.endswith("_bias")
    return (
        ""
        if is_known
        else f"PEFT rebuilds {target} in each pass, for adapters that narrowgauge does not know"
    )


def active_adapters(layer: Any) -> list[str]:
    """The names of those that its forward adds."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _are_plain(layer: Any, names: list[str]) -> bool:
    """PEFT 0.22 allows nothing else on experts, but a later one may."""
    return not any(
        name in layer.lora_variant
        or layer.lora_bias[name]
        or not isinstance(layer.lora_dropout[name], nn.Identity)
        for name in names
    )


def _constant_scale(scaling: float | Tensor) -> float:
    """For the kernels. Compiled hotswapping makes a scaling a tensor, which the host must not read."""
    return 1.0 if isinstance(scaling, Tensor) else float(scaling) or 1.0


def _rescale(a: Tensor, scaling: float | Tensor, scale: float) -> Tensor:
    """A takes what the kernels' scale leaves of its adapter's."""
    return a * (scaling / scale) if isinstance(scaling, Tensor) or scaling != scale else a


def _is_bare(factor: nn.Module) -> bool:
    """FSDP, DeepSpeed and offloading bring a module's weight only when it is called."""
    return type(factor) is nn.Linear and "forward" not in factor.__dict__ and not has_hooks(factor)


def _innermost(module: Any) -> Any:
    """As `get_base_layer`, which pays for an AttributeError on each call."""
    while isinstance(module, BaseTunerLayer):
        module = module.base_layer  # type: ignore[attr-defined]
    return module


def _is_switched(experts: Any) -> bool:
    if layers.is_on_interface(experts):
        return experts.config._experts_implementation in layers.FORWARDS
    return llama4.is_switched(experts)


def _refuse_frozen(layer: Any) -> None:
    name = getattr(layer, "parameter_name", "weight")
    if is_frozen(getattr(layer.get_base_layer(), name, None)):
        raise ValueError(
            f"an adapter cannot be merged into the frozen {name} of {type(layer.get_base_layer()).__name__}: "
            "rounding to its narrow format would lose most of the adapter. Keep the adapter apart, or save "
            "it and merge it into a bfloat16 copy of the model, with PeftModel.from_pretrained"
        )
