"""Making a model's weights frozen and narrow, and what such a model needs around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import FLOAT_DTYPES, printable
from narrowgauge.core.formats import FORMATS
from narrowgauge.gemm.api import adapted_linear
from narrowgauge.gemm.lora import DenseFactors
from narrowgauge.integrations.frozen import FrozenWeight, Packing, as_quantized, fields_as_bytes, is_frozen
from narrowgauge.quant import quantize

# The format of each value of `frozen=`.
FROZEN = {"fp8": "fp8_128x128", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
# How many elements of a stack are narrowed at once. The CPU's casts make several float32 copies of them.
_CHUNK, _CPU_CHUNK = 2**26, 2**20


class FrozenLinear(nn.Linear):
    """A dense layer of a narrow checkpoint. Gradients pass through it."""

    weight: Any
    recipe, exact = "fp8", False

    def forward(self, input: Tensor, lora: DenseFactors | None = None) -> Tensor:
        return adapted_linear(input, as_quantized(self.weight), self.bias, lora, self.recipe, self.exact)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


@register_quantization_config("narrowgauge")
class FrozenConfig(QuantizationConfigMixin):
    def __init__(self, element_sizes: dict[str, float] | None = None, **ignored: Any) -> None:
        self.quant_method: Any = "narrowgauge"
        self.element_sizes = element_sizes or {}  # of the frozen parameters, in bytes


@register_quantizer("narrowgauge")
class FrozenQuantizer(HfQuantizer):
    """Tells `device_map` the true sizes, Trainer that adapters can be trained, and `save_pretrained` no."""

    quantization_config: Any

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return self.quantization_config.element_sizes.get(param_name, param.element_size())

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "frozen narrow weights cannot be offloaded to disk; they must fit the devices and the host"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Now, since accelerate's hooks keep the forward that they find.
        for name in self.quantization_config.element_sizes:
            module = model.get_submodule(name.rpartition(".")[0])
            module._is_hf_initialized = True
            if type(module) is nn.Linear:
                module.__class__ = FrozenLinear

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True  # The refusal below says more than transformers' own.

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[None, dict[str, str]]:
        if not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "a model with frozen narrow weights cannot be saved whole. They never change, so save the "
                "adapter, with the PeftModel's save_pretrained, and open the checkpoint again with load."
            )
        return None, {}


def is_in_format(format: str, frozen: str) -> bool:
    """Any FP8 will do for "fp8": its bytes are better kept than rounded again."""
    return format == FROZEN[frozen] or (frozen == "fp8" and FORMATS[format].element.per_byte == 1)


def check_narrowable(name: str, packing: Packing) -> None:
    spec = FORMATS[packing.format]
    if spec.is_micro and packing.shape[-1] % spec.length:
        raise ValueError(
            f"{packing.format} needs a multiple of {spec.length} inputs; "
            f'{printable(name)} has {packing.shape[-1]}. frozen="fp8" takes any number.'
        )


def narrow(
    packing: Packing, dtype: torch.dtype, device: torch.device, matrices: Callable[[int, int], Tensor]
) -> FrozenWeight:
    """A few experts at a time. `matrices(start, stop)` gives theirs, as (experts, N, K) on the device."""
    weight, (experts, outputs, inputs) = FrozenWeight.empty(packing, dtype, device), packing.shape
    step = max((_CPU_CHUNK if device.type == "cpu" else _CHUNK) // (outputs * inputs), 1)
    for start in range(0, experts, step):
        cast = quantize(matrices(start, min(start + step, experts)), packing.format)
        for target, source in zip(fields_as_bytes(weight.quantized), fields_as_bytes(cast), strict=True):
            target[start : start + step] = source
    return weight


def plan_freezing(
    path: str, experts: nn.Module, name: str, frozen: str, is_transposed: bool
) -> Packing | None:
    """None if that stack is so already. It raises if the stack cannot be narrowed."""
    path, weight = printable(f"{path}.{name}"), dict(experts.named_parameters(recurse=False)).get(name)
    if weight is None or is_dtensor(weight):
        raise ValueError(
            f"frozen= needs plain parameters, so give it before split_experts and fully_shard; {path} is "
            f"{'sharded' if weight is not None else 'computed from others'}"
        )
    if isinstance(weight, FrozenWeight):
        if not is_in_format(weight.packing.format, frozen):
            raise ValueError(f"frozen must be None or match; {path} is frozen in {weight.packing.format}")
        return None
    if weight.is_meta or weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"frozen= needs weights in bfloat16, float16 or float32; {path} is {weight.dtype} on "
            f"{weight.device}. load(path, frozen=...) narrows a checkpoint as it reads it."
        )
    packing = Packing(FROZEN[frozen], tuple((weight.mT if is_transposed else weight).shape), 1, is_transposed)
    check_narrowable(path, packing)
    return packing


def freeze(experts: nn.Module, name: str, packing: Packing) -> None:
    weight = getattr(experts, name).detach()
    stack = weight.mT if packing.is_transposed else weight
    narrowed = narrow(packing, weight.dtype, weight.device, lambda start, stop: stack[start:stop])
    setattr(experts, name, FrozenWeight(narrowed))


def announce(model: nn.Module, *, recipe: str, exact: bool) -> None:
    """Give the dense frozen layers their recipe, and tell transformers and DDP of any frozen weights."""
    for module in model.modules():
        if isinstance(module, FrozenLinear):
            module.recipe, module.exact = recipe, exact
        elif isinstance(module, PreTrainedModel) and any(map(is_frozen, module.parameters())):
            holder: Any = module
            holder.is_quantized = True
            if getattr(holder, "hf_quantizer", None) is None:
                holder.hf_quantizer = FrozenQuantizer(FrozenConfig())
    ignore_in_ddp(model)


def ignore_in_ddp(model: Any) -> None:
    """DDP would join the frozen weights to other parameters, to broadcast rank 0's."""
    if names := [name for name, weight in model.named_parameters() if is_frozen(weight)]:
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
        model._ddp_params_and_buffers_to_ignore = sorted({*ignored, *names})
