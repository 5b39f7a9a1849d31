"""Refusing a narrow checkpoint that transformers' own loaders have opened.

Their FP8 layers have no backward, their MXFP4 layer bypasses the experts interface, and they skip ModelOpt's
scales. Each would go wrong without a word.
"""

from typing import Any, NoReturn

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

from narrowgauge.integrations.transformers.layers import FORWARDS

_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "nvfp4")
_MODULES = {"FP8Experts", "FP8Linear", "Mxfp4GptOssExperts", "FbgemmFp8Llama4TextExperts"}


def refuse_stock_narrow(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in _MODULES or _holds_narrow_weights(module):
            _refuse(module)


def _holds_narrow_weights(module: nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel):
        return False
    quantization = getattr(getattr(module, "config", None), "quantization_config", None)
    # It stays a dict if transformers does not know the method.
    if isinstance(quantization, dict):
        return quantization.get("quant_method") == "modelopt"
    return getattr(quantization, "quant_method", None) in _METHODS and not getattr(
        quantization, "dequantize", False
    )


def _refuse(module: nn.Module, *inputs: Any, **named_inputs: Any) -> NoReturn:
    raise ValueError(
        "narrowgauge cannot train a narrow checkpoint as from_pretrained opens it "
        f"({type(module).__name__}). Open it with narrowgauge.integrations.transformers.load(path)."
    )


def _while_building(module: Any, name: str, child: nn.Module) -> None:
    """So `from_pretrained(..., experts_implementation="narrowgauge")` stops before it reads any weight."""
    if _holds_narrow_weights(module) and module.config._experts_implementation in FORWARDS:
        _refuse(module)


register_module_module_registration_hook(_while_building)
for _name in FORWARDS:
    ALL_FP8_EXPERTS_FUNCTIONS.register(_name, _refuse)
