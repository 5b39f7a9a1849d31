"""Refusing a narrow checkpoint that transformers' own loaders have opened.

Their FP8 layers have no backward, their MXFP4 layer bypasses the experts interface, and they skip ModelOpt's
scales and the second scale of compressed-tensors' NVFP4 experts. Each would go wrong without a word.
"""

from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.utils.hub import cached_file

from narrowgauge.core import checkpoint_configs
from narrowgauge.core.tensor_files import Checkpoint
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers.layers import FORWARDS

_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "nvfp4")
_MODULES = {"FP8Experts", "FP8Linear", "Mxfp4GptOssExperts", "FbgemmFp8Llama4TextExperts"}


def refuse_stock_narrow(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in _MODULES or _holds_narrow_weights(module):
            _refuse(module)


def _holds_narrow_weights(module: nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel) or (config := getattr(module, "config", None)) is None:
        return False
    quantization = getattr(config, "quantization_config", None)
    if quantization is None:
        return not any(map(is_frozen, module.parameters())) and _has_scaled_experts(config.name_or_path)
    # It stays a dict if transformers does not know the method.
    if isinstance(quantization, dict):
        return checkpoint_configs.method_of(quantization) == "modelopt"
    method = getattr(quantization, "quant_method", None)
    if method == "compressed-tensors":
        return getattr(quantization, "use_optimized_inference", False) or any(
            weights.get("type") == "float" and weights.get("strategy") in ("tensor_group", "block")
            for weights in checkpoint_configs.weight_schemes(quantization.to_dict()).values()
        )
    return method in _METHODS and not getattr(quantization, "dequantize", False)


def _has_scaled_experts(path: str | None) -> bool:
    """ModelOpt may say so only in hf_quant_config.json, which transformers neither fetches nor reads."""
    try:
        if not path or (config := cached_file(path, "config.json", local_files_only=True)) is None:
            return False
        with Checkpoint(Path(config).parent) as checkpoint:
            return any(".experts." in name and name.endswith("weight_scale") for name in checkpoint.places)
    except (OSError, ValueError):
        return False


def _refuse(module: nn.Module, *inputs: Any, **named_inputs: Any) -> NoReturn:
    raise ValueError(
        "narrowgauge cannot train a narrow checkpoint as from_pretrained opens it "
        f"({type(module).__name__}). Open it with narrowgauge.integrations.transformers.load(path)."
    )


def _while_building(module: nn.Module, name: str, child: nn.Module) -> None:
    """So `from_pretrained(..., experts_implementation="narrowgauge")` stops before it reads any weight."""
    if not isinstance(module, PreTrainedModel):
        return
    is_ours = getattr(getattr(module, "config", None), "_experts_implementation", None) in FORWARDS
    # from_pretrained builds on meta. Elsewhere the weights are new, whatever checkpoint the config came from.
    if is_ours and torch.get_default_device().type == "meta" and _holds_narrow_weights(module):
        _refuse(module)


register_module_module_registration_hook(_while_building)
for _name in FORWARDS:
    ALL_FP8_EXPERTS_FUNCTIONS.register(_name, _refuse)
