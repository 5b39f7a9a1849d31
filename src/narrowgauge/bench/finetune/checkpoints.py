"""Released models' shapes and layouts, with random weights. Every layer has the same, which is quick."""

import contextlib
import copy
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto import AutoConfig, AutoModelForCausalLM

from narrowgauge.core.errors import UserError
from narrowgauge.core.quantized import Quantized
from narrowgauge.quant import quantize

_FIRST_LAYER, _WRITERS = "model.layers.0.", 16
_QUANTIZATION_CONFIGS = {
    "fp8_128x128": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
}


class Model(NamedTuple):
    type: str
    sizes: dict[str, Any]

    @property
    def layers(self) -> int:
        return self.sizes["num_hidden_layers"]

    def config(self, layers: int) -> Any:
        return AutoConfig.for_model(self.type, **self.sizes | {"num_hidden_layers": layers}, dtype="bfloat16")


QWEN3_30B = Model(
    "qwen3_moe",
    {"num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)
# The other sizes are the config's defaults.
GPT_OSS_20B = Model("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32})
GPT_OSS_120B = Model("gpt_oss", {"num_hidden_layers": 36, "num_local_experts": 128})


class Weights(NamedTuple):
    """Of a model with one layer."""

    model: Model
    format: str
    stored: dict[str, Tensor]  # by the publisher's names, on the host
    decoded: dict[str, Tensor]  # by transformers' names, in bfloat16 on the host

    @classmethod
    def draw(cls, model: Model, format: str, device: torch.device, *, decodes: bool = True) -> "Weights":
        torch.manual_seed(0)
        with torch.device(device):
            state = AutoModelForCausalLM.from_config(model.config(1)).state_dict()
        stored: dict[str, Tensor] = {}
        for name, weight in state.items():
            if model.type == "gpt_oss" and name.endswith("_proj"):
                q = quantize(weight.mT.contiguous(), format)
                stored[f"{name}_blocks"] = q.data.view(torch.uint8).unflatten(2, (-1, 16))
                stored[f"{name}_scales"] = q.scale.view(torch.uint8)
                state[name] = q.dequantize(weight.dtype).mT if decodes else weight
            elif model.type != "gpt_oss" and re.search(r"_proj(\.weight)?$", name):
                q = quantize(weight, format)
                stored |= dict(_matrices(name, q))
                state[name] = q.dequantize(weight.dtype) if decodes else weight
            else:
                stored[name] = weight
        stored = {name: each.to("cpu", copy=True) for name, each in stored.items()}
        return cls(model, format, stored, {name: each.cpu() for name, each in state.items() if decodes})

    def expanded(self, layers: int, device: torch.device) -> Any:
        """transformers' own model on the decoded weights."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.model.config(layers))
        decoded = {name: each.to(device) for name, each in self.decoded.items()}
        state = {
            name: decoded[re.sub(r"layers\.\d+", "layers.0", name)].clone(
                memory_format=torch.contiguous_format
            )
            for name in model.state_dict()
        }
        model.load_state_dict(state, assign=True)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
        return model

    @contextlib.contextmanager
    def written(self, layers: int, parent: Path | None) -> Iterator[Path]:
        """A checkpoint's folder, with a shard for each layer."""
        own = {name: each for name, each in self.stored.items() if name.startswith(_FIRST_LAYER)}
        shards = [{name: each for name, each in self.stored.items() if name not in own}]
        shards += [
            {name.replace(_FIRST_LAYER, f"model.layers.{layer}."): each for name, each in own.items()}
            for layer in range(layers)
        ]
        size, parent = (
            sum(t.nbytes for each in shards for t in each.values()),
            parent or Path(tempfile.gettempdir()),
        )
        if size > (free := shutil.disk_usage(parent).free):
            raise UserError(
                f"the checkpoint needs {size / 1e9:.1f} GB, and {parent} has {free / 1e9:.1f}; "
                "choose another --folder"
            )
        with tempfile.TemporaryDirectory(prefix="narrowgauge-", dir=parent) as name:
            folder, config = Path(name), self.model.config(layers)
            files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
            with ThreadPoolExecutor(_WRITERS) as pool:
                list(pool.map(lambda shard, file: save_file(shard, folder / file), shards, files))
            places = {key: file for shard, file in zip(shards, files, strict=True) for key in shard}
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), "utf-8")
            config.quantization_config = copy.deepcopy(_QUANTIZATION_CONFIGS[self.format])
            config.save_pretrained(folder)
            yield folder


def _matrices(name: str, q: Quantized) -> Iterator[tuple[str, Tensor]]:
    """As Qwen's FP8 and ModelOpt's NVFP4 store them: each expert's gate, up and down alone."""
    if q.data.dim() == 2:
        yield from _matrix(name, q.data, q.scale, q.decode_scale)
        return
    prefix, _, stack = name.rpartition(".")
    parts = stack.removesuffix("_proj").split("_")
    for expert in range(q.shape[0]):
        second = None if q.decode_scale is None else q.decode_scale[expert]
        pieces = zip(parts, q.data[expert].chunk(len(parts)), q.scale[expert].chunk(len(parts)), strict=True)
        for part, data, scale in pieces:
            yield from _matrix(f"{prefix}.{expert}.{part}_proj.weight", data, scale, second)


def _matrix(name: str, data: Tensor, scale: Tensor, second: Tensor | None) -> list[tuple[str, Tensor]]:
    if second is None:
        return [(name, data), (f"{name}_scale_inv", scale)]
    return [(name, data.view(torch.uint8)), (f"{name}_scale", scale), (f"{name}_scale_2", second)]
