"""A model's weights under their plain names, whatever wraps, shards or adapts them."""

import collections
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import printable
from narrowgauge.core.quantized import Quantized
from narrowgauge.integrations.frozen import FrozenWeight, is_frozen_in
from narrowgauge.integrations.fsdp.sharding import reshard
from narrowgauge.integrations.transformers.stock_loaders import refuse_stock_narrow
from narrowgauge.integrations.transformers.switching import find_experts

_WRAPPERS = re.compile(r"\.(base_layer|_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
_LAYER = re.compile(r".*?\.\d+\.")


class Adapter(NamedTuple):
    """PEFT's factors. A stack's A is (E r, in), expert-major, and its B (out, r E), rank-major."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool  # BA is the transpose of what the module holds


class Weight(NamedTuple):
    name: str
    tensor: Any  # a Tensor or a FrozenWeight, or a DTensor of one
    module: nn.Module
    adapters: tuple[Adapter, ...] = ()
    is_narrow: bool = False  # in the export
    is_transposed: bool = False  # a stack of (K, N) matrices
    keeps_dtype: bool = False

    @property
    def kind(self) -> str:
        return _LAYER.sub("", self.name, 1).removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K) or (E, N, K)."""
        *stack, rows, columns = self.tensor.shape
        return (*stack, columns, rows) if self.is_transposed else (*stack, rows, columns)

    def dtype_in(self, dtype: torch.dtype) -> torch.dtype:
        return self.tensor.dtype if self.keeps_dtype or not self.tensor.is_floating_point() else dtype

    def gather(self) -> "Weight":
        adapters = tuple(each._replace(a=_whole(each.a), b=_whole(each.b)) for each in self.adapters)
        return self._replace(tensor=_whole(self.tensor), adapters=adapters)

    def stored(self, expert: int | None) -> tuple[Quantized, ...]:
        """A frozen matrix, or its gate and its up."""
        if expert is None:
            return self.tensor.parts
        # Each rank of split experts has packed its own.
        packing = self.tensor.packing
        shard, index = divmod(expert, packing.shape[0])
        return tuple(
            Quantized(
                data=part.data[index],
                scale=part.scale[index],
                format=part.format,
                decode_scale=None if part.decode_scale is None else part.decode_scale[index],
            )
            for part in packing.views(self.tensor.packed.split(packing.shape[0])[shard])
        )

    def values(self, expert: int | None = None) -> Tensor:
        """All of it, or one expert's (N, K). With adapters or narrow elements, in float32."""
        if isinstance(self.tensor, FrozenWeight):
            values = torch.cat([part.dequantize() for part in self.stored(expert)])
        else:
            values = self.tensor if expert is None else self.tensor[expert]
            values = values.mT if self.is_transposed else values
        for a, b, scale, is_transposed in self.adapters:
            if expert is not None:
                a, b = a.unflatten(0, (len(self.tensor), -1))[expert], b[:, expert :: len(self.tensor)]
            with torch.autocast(values.device.type, enabled=False):
                delta = b.to(values.device, torch.float32) @ a.to(values.device, torch.float32) * scale
            values = values + (delta.T if is_transposed != self.is_transposed else delta)
        return values


class FoundWeights(NamedTuple):
    model: Any  # transformers' own
    layers: list[list[Weight]]
    is_sharded: bool
    is_untied: bool  # training has parted weights that the config ties
    has_biased_experts: bool
    float_layers: set[str]


def find_weights(wrapped: nn.Module, format: str) -> FoundWeights:
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(wrapped).__name__}")
    model: Any = next((each for each in wrapped.modules() if isinstance(each, PreTrainedModel)), None)
    if model is None:
        raise ValueError(f"model must be, or wrap, a model of transformers; got {type(wrapped).__name__}")
    if getattr(getattr(wrapped, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("export merges only plain LoRA; got a learned prompt")
    refuse_stock_narrow(model)
    reshard(wrapped)
    weights = _plain_weights(model, format)

    experts = list(find_experts(model))
    if not experts or any(each.layout is None for each in experts):
        raise ValueError(f"export needs experts that narrowgauge can run; {type(model).__name__} has others")
    for path, _, layout, _ in experts:
        assert layout is not None
        for name in (f"{_plain(path)}.{stack}" for stack in layout.weights):
            if name not in weights or weights[name].tensor.dim() != 3:
                raise ValueError(
                    f"{printable(name)} must be a parameter; FSDP1 and parametrizations replace it"
                )
            weights[name] = weights[name]._replace(is_narrow=True, is_transposed=layout.is_transposed)

    tied = {name: source for name, source in model.all_tied_weights_keys.items() if name in weights}
    is_untied = any(
        weights[name].tensor is not weights[source].tensor
        or weights[name].adapters
        or weights[source].adapters
        for name, source in tied.items()
    )
    layers = collections.defaultdict(list)
    for name, weight in weights.items():
        if is_untied or name not in tied:
            layers[(_LAYER.match(name) or [""])[0]].append(weight)
    return FoundWeights(
        model,
        list(layers.values()),
        any(is_dtensor(weight.tensor) for weight in weights.values()),
        is_untied,
        any(each.layout is not None and each.layout.has_bias for each in experts),
        {
            name.removesuffix(".weight")
            for name, weight in weights.items()
            if isinstance(weight.module, nn.Linear) and name.endswith(".weight") and not weight.is_narrow
        },
    )


def _plain_weights(model: PreTrainedModel, format: str) -> dict[str, Weight]:
    modules = dict(model.named_modules(remove_duplicate=False))
    adapters: dict[str, list[Adapter]] = collections.defaultdict(list)
    dropped, renamed = [], {}
    for path, module in modules.items():
        if _is_of_peft(module, "tuners.tuners_utils", "BaseTunerLayer"):
            adapters[f"{_plain(path)}.{getattr(module, 'parameter_name', 'weight')}"] += _adapters(
                path, module
            )
            dropped += [f"{path}.{name}." for name in module.adapter_layer_names]
        elif _is_of_peft(module, "utils.other", "ModulesToSaveWrapper"):
            trained = [name for name in module.active_adapters if name in module.modules_to_save]
            used = (
                f"modules_to_save.{trained[0]}"
                if trained and not module.disable_adapters
                else "original_module"
            )
            renamed[f"{path}.{used}."] = f"{path}."
            dropped.append(f"{path}.")

    saved, in_float32 = set(map(_plain, model.state_dict())), model._keep_in_fp32_modules_strict or ()
    is_wide, weights = model.dtype == torch.float32, {}
    for path, module in modules.items():
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            name, is_parameter = f"{path}.{own}".lstrip("."), isinstance(tensor, nn.Parameter)
            if not is_parameter and _plain(name) not in saved:
                continue
            if (prefix := next(filter(name.startswith, renamed), None)) is not None:
                name = renamed[prefix] + name.removeprefix(prefix)
            elif name.startswith(tuple(dropped)):
                continue
            name = _plain(name)
            if tensor.is_meta:
                raise ValueError(f"{printable(name)} has no values: it is offloaded, or was never loaded")
            weights[name] = Weight(
                name,
                tensor,
                module,
                tuple(adapters[name]),
                is_narrow=is_frozen_in(tensor, format),
                keeps_dtype=tensor.dtype == torch.float32
                and (not (is_wide and is_parameter) or any(re.search(each, name) for each in in_float32)),
            )
    return weights


def _adapters(path: str, layer: Any) -> list[Adapter]:
    """Those that forward would add."""
    from peft.tuners import lora

    from narrowgauge.integrations.transformers.peft_modules import active_adapters

    if not isinstance(layer, lora.Linear | lora.ParamWrapper):
        raise ValueError(
            f"export merges only LoRA on linear layers and experts; {printable(path)} has a "
            f"{type(layer).__name__}. Merge it first, with merge_and_unload."
        )
    wrapper: Any = layer
    names = active_adapters(wrapper)
    if any(name in wrapper.lora_variant or wrapper.lora_bias[name] for name in names):
        raise ValueError(
            f"export merges only plain LoRA; {printable(path)} has a variant or a bias. Merge it first, with "
            "merge_and_unload."
        )
    is_transposed = wrapper.fan_in_fan_out
    if isinstance(layer, lora.ParamWrapper) and wrapper.get_param().dim() == 3:
        is_transposed = not wrapper._did_swap_in_out_features
    return [
        Adapter(
            wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name], is_transposed
        )
        for name in names
    ]


def _is_of_peft(module: nn.Module, where: str, name: str) -> bool:
    """Whoever has such a module has imported PEFT."""
    return isinstance(module, getattr(sys.modules.get(f"peft.{where}"), name, ()))


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if is_dtensor(tensor) else tensor
