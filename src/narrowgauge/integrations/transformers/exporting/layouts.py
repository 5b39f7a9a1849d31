"""The names, dtypes and shapes under which each publisher stores a narrow weight, and its config."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from narrowgauge.core.errors import check_choice, printable
from narrowgauge.core.formats import BLOCK, FORMATS, NVFP4_RANGE
from narrowgauge.core.quantized import Quantized
from narrowgauge.integrations.transformers.exporting.rounding import Matrix
from narrowgauge.integrations.transformers.exporting.weights import FoundWeights, Weight

_PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


class Place(NamedTuple):
    """Where a weight goes: under one name as a whole stack, or else under those of each matrix's parts."""

    stack: str | None
    matrices: list[list[str]]
    is_transposed: bool = False  # the stack


class Publisher(NamedTuple):
    name: str  # "deepseek", "gpt-oss", "compressed-tensors" or "modelopt"
    format: str

    def place(self, model: PreTrainedModel, weight: Weight) -> Place:
        """The family's own names. Where it has only whole stacks, those that the layout's servers know."""
        own = revert_weight_conversion(model, {weight.name: torch.empty(weight.tensor.shape, device="meta")})
        (first, stored), *others = own.items()
        if len(weight.shape) == 2:
            return Place(None, [[first]])
        if stored.dim() == 2:
            return Place(None, _names_by_expert(model, weight))
        module, _, stack = weight.name.rpartition(".")
        is_joined = stack != "gate_up_proj" or weight.shape[1] // 2 % BLOCK == 0
        if self.name == "gpt-oss":
            return Place(weight.name, [])
        if self.name == "deepseek" and is_joined and not others:
            name = first if first.endswith(f"experts.{stack}") else weight.name
            return Place(name, [], tuple(stored.shape) != weight.shape or weight.is_transposed)
        module = first.rpartition(".")[0] if re.search(r"experts\.\w+$", first) else module
        parts = _PROJECTIONS[stack]
        return Place(
            None, [[f"{module}.{expert}.{part}.weight" for part in parts] for expert in range(len(stored))]
        )

    def tensors(self, place: Place, matrices: list[Matrix], input_amax: Tensor | None) -> dict[str, Tensor]:
        if place.stack is None:
            return {
                key: value
                for names, matrix in zip(place.matrices, matrices, strict=True)
                for name, part in zip(names, matrix.split(len(names)), strict=True)
                for key, value in self._of_matrix(name, part, input_amax).items()
            }
        q = Quantized.stack([matrix.parts[0] for matrix in matrices])
        if self.name == "gpt-oss":
            blocks = q.data.view(torch.uint8).unflatten(2, (-1, 16))
            return {f"{place.stack}_blocks": blocks, f"{place.stack}_scales": q.scale.view(torch.uint8)}
        data, scale = (q.data.mT, q.scale.mT) if place.is_transposed else (q.data, q.scale)
        return {place.stack: data, f"{place.stack}_scale_inv": scale}

    def _of_matrix(self, name: str, matrix: Matrix, input_amax: Tensor | None) -> dict[str, Tensor]:
        (q,), module = matrix.parts, name.removesuffix("weight")
        if self.name == "deepseek":
            return {name: q.data, f"{name}_scale_inv": q.scale}
        pairs = q.data.view(torch.uint8)
        if q.decode_scale is None:
            return {f"{name}_packed": pairs, f"{name}_scale": q.scale.view(torch.uint8)}
        if self.name == "modelopt":
            inputs = {} if input_amax is None else {f"{module}input_scale": input_amax / NVFP4_RANGE}
            return {name: pairs, f"{name}_scale": q.scale, f"{name}_scale_2": q.decode_scale, **inputs}
        second = 1 / q.decode_scale[None] if matrix.encode_scales is None else matrix.encode_scales
        inputs = {} if input_amax is None else {f"{module}input_global_scale": NVFP4_RANGE / input_amax[None]}
        return {f"{name}_packed": pairs, f"{name}_scale": q.scale, f"{name}_global_scale": second, **inputs}

    def config(self, in_floats: list[str], *, is_calibrated: bool) -> dict[str, Any]:
        if self.name == "gpt-oss":
            return {"quant_method": "mxfp4", "modules_to_not_convert": in_floats}
        if self.name == "deepseek":
            blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
            return {"quant_method": "fp8", **blocks, "modules_to_not_convert": in_floats}
        scheme = {"num_bits": 4, "type": "float", "group_size": FORMATS[self.format].length, "dynamic": False}
        if self.name == "modelopt":
            inputs = scheme
            own = {
                "quant_algo": "NVFP4" if is_calibrated else "W4A16_NVFP4",
                "group_size": scheme["group_size"],
            }
        else:
            strategy, dtype = (
                ("tensor_group", "float8_e4m3fn") if self.format == "nvfp4" else ("group", "uint8")
            )
            scheme |= {"symmetric": True, "strategy": strategy, "scale_dtype": f"torch.{dtype}"}
            inputs = scheme | {"dynamic": "local"}
            own = {"format": f"{self.format}-pack-quantized", "quantization_status": "compressed"}
        group = {
            "targets": ["Linear"],
            "weights": scheme,
            "input_activations": inputs if is_calibrated else None,
        }
        return {"quant_method": self.name, **own, "config_groups": {"group_0": group}, "ignore": in_floats}


def choose(found: FoundWeights, format: str, layout: str | None) -> Publisher:
    if layout is not None:
        check_choice("layout, unless it is None,", layout, ["modelopt"])
        if format != "nvfp4":
            raise ValueError(f'the layout "modelopt" needs the format "nvfp4"; got {format!r}')
    if found.has_biased_experts:
        if format != "mxfp4":
            raise ValueError(
                f'servers take experts with biases, as gpt-oss has, only in "mxfp4"; got {format!r}'
            )
        return Publisher("gpt-oss", format)
    return Publisher(layout or ("deepseek" if format == "fp8" else "compressed-tensors"), format)


def _names_by_expert(model: PreTrainedModel, weight: Weight) -> list[list[str]]:
    """By watching what transformers does to a small stack of distinct numbers."""
    parts = len(_PROJECTIONS[weight.name.rpartition(".")[2]])
    probe = torch.arange(weight.shape[0] * 12, device="cpu").view(-1, 4, 3)
    names = {
        str(each.tolist()): name
        for name, each in revert_weight_conversion(model, {weight.name: probe}).items()
    }
    try:
        return [[names[str(part.tolist())] for part in matrix.chunk(parts)] for matrix in probe]
    except KeyError:
        raise ValueError(
            f"transformers rearranges {printable(weight.name)} on saving, in a way that export does not know"
        ) from None
