"""Writing a model in each publisher's layout, with none of narrowgauge's code.

An encoder takes a weight's name and its (..., out, in) values. It gives what to store, and what that means.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
INDEX = "model.safetensors.index.json"


def block_maxima(w, height, length):
    padded = F.pad(w.abs(), (0, -w.shape[-1] % length, 0, -w.shape[-2] % height))
    return padded.unflatten(-1, (-1, length)).amax(-1).unflatten(-2, (-1, height)).amax(-2).clamp(min=1e-12)


def spread(scale, w, height, length):
    whole = scale.float().repeat_interleave(height, -2).repeat_interleave(length, -1)
    return whole[..., : w.shape[-2], : w.shape[-1]]


def fp8(name, w, *, suffix, block=(128, 128), dtype=torch.float32, reshape=lambda scale: scale):
    """A side of the block that is None spans the matrix."""
    block = [side or size for side, size in zip(block, w.shape[-2:], strict=True)]
    scale = block_maxima(w, *block) / 448
    scale = (scale.log2().ceil().exp2() if dtype == E8M0 else scale).to(dtype)
    data = (w / spread(scale, w, *block)).clamp(-448, 448).to(E4M3)
    scale_name = name.removesuffix(".weight") + suffix if suffix == ".scale" else name + suffix
    return {name: data, scale_name: reshape(scale)}, data.float() * spread(scale, w, *block)


def e2m1(x):
    """The pairs, with the even element in the low half, and their values."""
    codes = torch.bucketize(x.abs().contiguous(), (E2M1[1:] + E2M1[:-1]) / 2)
    nibbles = (codes + 8 * (x < 0)).to(torch.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, E2M1[codes] * x.sign()


def mxfp4(name, w, *, publisher):
    exponent = (block_maxima(w, 1, 32) / 6).log2().ceil()
    pairs, values = e2m1(w / spread(exponent.exp2(), w, 1, 32))
    scale = (exponent + 127).to(torch.uint8)
    if publisher == "gpt-oss":
        stored = {f"{name}_blocks": pairs.unflatten(-1, (-1, 16)), f"{name}_scales": scale}
    else:
        stored = {name: pairs.view(torch.int8), name.removesuffix("weight") + "scale": scale.view(E8M0)}
    return stored, values * spread(exponent.exp2(), w, 1, 32)


def nvfp4(name, w, *, publisher, amax=None):
    second = (w.abs().amax((-2, -1)) if amax is None else torch.tensor(amax)) / (6 * 448)
    scale = (block_maxima(w, 1, 16) / 6 / second[..., None, None]).clamp(2**-9, 448).to(E4M3)
    whole = spread(scale, w, 1, 16) * second[..., None, None]
    pairs, values = e2m1(w / whole)
    module, one = name.removesuffix("weight"), torch.ones(())
    if publisher == "modelopt":
        stored = {name: pairs, f"{name}_scale_2": second, f"{module}input_scale": one}
    else:
        stored = {f"{name}_packed": pairs, f"{name}_global_scale": 1 / second.reshape(-1)}
        stored[f"{module}input_global_scale"] = one.reshape(1)
    return stored | {f"{name}_scale": scale}, values * whole


def compressed_tensors(bits, strategy, **more):
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "strategy": strategy, **more}
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


class Layout(NamedTuple):
    format: str  # that narrowgauge holds it in
    config: dict
    experts: Callable
    dense: Callable | bool = True  # True for as the experts, and False for floats


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_deepseek = functools.partial(fp8, suffix="_scale_inv")
_deepseek_v4 = functools.partial(fp8, suffix=".scale", dtype=E8M0)
_scaled = functools.partial(fp8, suffix="_scale")
LAYOUTS = {
    "deepseek": Layout("fp8_128x128", BLOCKS, _deepseek),
    "deepseek-bf16": Layout("fp8_128x128", BLOCKS, functools.partial(_deepseek, dtype=torch.bfloat16)),
    "deepseek-e8m0": Layout("fp8_128x128", BLOCKS, functools.partial(_deepseek, dtype=E8M0)),
    "deepseek-v4": Layout("fp8_128x128", BLOCKS, _deepseek_v4),
    "deepseek-v4-mxfp4": Layout(
        "mxfp4", BLOCKS, functools.partial(mxfp4, publisher="deepseek"), _deepseek_v4
    ),
    "compressed-blocks": Layout(
        "fp8_128x128", compressed_tensors(8, "block", block_structure=[128, 128]), _scaled
    ),
    "compressed-channels": Layout(
        "fp8_1x128",
        compressed_tensors(8, "channel"),
        functools.partial(_scaled, block=(1, None), dtype=torch.bfloat16),
    ),
    "compressed-nvfp4": Layout(
        "nvfp4",
        compressed_tensors(4, "tensor_group", group_size=16),
        functools.partial(nvfp4, publisher="compressed-tensors"),
    ),
    "modelopt-blocks": Layout(
        "fp8_128x128",
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        functools.partial(_scaled, reshape=lambda scale: scale[..., None, :, None]),
    ),
    "modelopt-tensors": Layout(
        "fp8_128x128",
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        functools.partial(_scaled, block=(None, None), reshape=lambda scale: scale[..., 0, 0]),
    ),
    # With one second scale for all, so gate and up share theirs.
    "modelopt-nvfp4": Layout(
        "nvfp4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        functools.partial(nvfp4, publisher="modelopt", amax=2.0),
    ),
    "gpt-oss": Layout(
        "mxfp4", {"quant_method": "mxfp4"}, functools.partial(mxfp4, publisher="gpt-oss"), False
    ),
    "mxfp8": Layout(
        "mxfp8",
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        functools.partial(
            _deepseek, block=(1, 32), dtype=E8M0, reshape=lambda scale: scale.view(torch.uint8)
        ),
    ),
}

_EXPERTS = re.compile(r"experts\.(\d+\.\w+\.weight|gate_up_proj|down_proj)$|(in|out)put_linear\.weight$")
_DENSE = re.compile(r"^(?!.*visual).*(_proj\w*|\.w[123qo]\w*|\.wkv)\.weight$")


def write(source, folder, layout, *, is_transposed=False, shards=2):
    """Encode the checkpoint in `source`. Gives two folders in `folder`: the result, and its decoded values.

    Args:
        is_transposed: The stacks in `source` are (E, in, out).
    """
    layout, narrow, decoded = LAYOUTS[layout], {}, {}
    dense = layout.experts if layout.dense is True else layout.dense
    for name, w in load_file(source / "model.safetensors").items():
        encode = layout.experts if _EXPERTS.search(name) else _DENSE.search(name) and dense
        # FP4 is paired along the inputs, wherever they lay.
        turns = is_transposed and w.dim() == 3 and layout.format.endswith("fp4")
        stored, values = encode(name, (w.mT if turns else w).float()) if encode else ({name: w}, w)
        narrow.update(stored)
        decoded[name] = values.mT if turns else values
    for kind, tensors in (("narrow", narrow), ("decoded", decoded)):
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("*.safetensors"))
        write_tensors(folder / kind, tensors, shards if kind == "narrow" else 1)
    edit_config(folder / "narrow", quantization_config=layout.config)
    return folder / "narrow", folder / "decoded"


def write_tensors(folder, tensors, shards=2):
    """Dealt out in turn, so that a weight and its scale lie in different shards."""
    files = [f"model-{shard}.safetensors" for shard in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(sorted(tensors))}
    for file in files:
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def tiny_model(family, *, width=128, **changes):
    """Random, in bfloat16, with weights of sizes that differ, so that a misplaced scale shows.

    Each token takes all four experts: no rounding can then change the routing.
    """
    import transformers

    text = {
        **{"vocab_size": 96, "hidden_size": 160, "num_hidden_layers": 1, "num_experts_per_tok": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": width},
        **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    }
    four = {"moe_intermediate_size": width, "num_experts": 4}
    routed = {"moe_intermediate_size": width, "n_routed_experts": 4}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 160}
    name, fields = {
        "qwen3_moe": ("Qwen3MoeForCausalLM", text | four),
        "mixtral": ("MixtralForCausalLM", text | {"num_local_experts": 4}),
        "granite": ("GraniteMoeForCausalLM", text | {"num_local_experts": 4, "tie_word_embeddings": True}),
        "gpt_oss": ("GptOssForCausalLM", text | {"num_local_experts": 4}),
        "llama4": ("Llama4ForCausalLM", text | {"num_local_experts": 4, "intermediate_size_mlp": width}),
        "deepseek_v3": (
            "DeepseekV3ForCausalLM",
            text
            | routed
            | latent
            | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "v_head_dim": 32},
        ),
        "deepseek_v4": (
            "DeepseekV4ForCausalLM",
            text
            | routed
            | {"num_key_value_heads": 1, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
            | {"head_dim": 64, "mlp_layer_types": ["moe"], "layer_types": ["sliding_attention"]},
        ),
        "nemotron_h": (
            "NemotronHForCausalLM",
            text | routed | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 64},
        ),
        "qwen3_vl": (
            "Qwen3VLMoeForConditionalGeneration",
            {
                "text_config": text | four | {"rope_parameters": rope},
                "vision_config": vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 4},
            },
        ),
    }[family]
    cls, generator = getattr(transformers, name), torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = cls(cls.config_class(**fields | changes))
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and ".hc_" not in name:
            sizes = 0.5 + torch.rand((*weight.shape[:-1], 1), generator=generator)
            weight.data = torch.randn(weight.shape, generator=generator) * sizes / 12
    return model.bfloat16()
