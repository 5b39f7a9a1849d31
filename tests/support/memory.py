"""The manual's table of memory, from the models' sizes. To print it: python -m support.memory, in tests/."""

import torch
import transformers

from narrowgauge.integrations.frozen import Packing

RANK = 8
# Float32 factors, their gradients, and AdamW's two moments.
BYTES_PER_TRAINED = 16
_QWEN = {"head_dim": 128, "num_key_value_heads": 4, "num_experts": 128}
# The type of each, and where its config differs from that type's defaults.
MODELS = {
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN | {"num_hidden_layers": 48}),
    "Mixtral-8x7B": ("mixtral", {}),
    "Qwen3-Next-80B-A3B": ("qwen3_next", {}),
    "Llama 4 Scout, text only": ("llama4_text", {}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "Qwen3-235B-A22B": (
        "qwen3_moe",
        _QWEN
        | {
            "num_hidden_layers": 94,
            "hidden_size": 4096,
            "num_attention_heads": 64,
            "moe_intermediate_size": 1536,
        },
    ),
    "DeepSeek-V3": ("deepseek_v3", {}),
}


def row(name):
    kind, sizes = MODELS[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )
    stacks = [w for path, w in model.named_parameters() if ".experts." in path and w.dim() == 3]
    attention = [
        each.weight
        for path, each in model.named_modules()
        if "attn." in path and isinstance(each, torch.nn.Linear)
    ]
    total = model.num_parameters()
    others = 2 * (total - sum(stack.numel() for stack in stacks))
    # Either way round, a stack has the same number of scales.
    narrow = [
        others + sum(len(stack) * Packing(format, tuple(stack.shape)).row_bytes for stack in stacks)
        for format in ("fp8_128x128", "mxfp4", "nvfp4")
    ]
    trained = sum(RANK * w.shape[:-2].numel() * sum(w.shape[-2:]) for w in stacks + attention)
    sizes = [2 * total, *narrow, BYTES_PER_TRAINED * trained]
    return [name, f"{total / 1e9:.1f}B", *(f"{size / 2**30:.1f}" for size in sizes)]


if __name__ == "__main__":
    for each in MODELS:
        print(f"| {' | '.join(row(each))} |")
