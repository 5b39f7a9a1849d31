import pytest
import torch
import transformers

import narrowgauge as ng

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}


def sort(model):
    """Each trained parameter's name, shortened, and how it is trained."""
    optimizer = ng.optim.Muon(ng.optim.param_groups(model, lr=0.5, weight_decay=0.3))
    found = {}
    for group in optimizer.param_groups:
        assert group["lr"] == (0.5 if group["algorithm"] == "adamw" else 1e-3)
        how = (
            group["weight_decay"] if group["algorithm"] == "adamw" else (group["split"], group["transposed"])
        )
        found |= {name.removesuffix(".weight").split(".")[-1]: how for name in group["param_names"]}
    assert sum(len(group["params"]) for group in optimizer.param_groups) == sum(
        p.requires_grad for p in model.parameters()
    )
    return found


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            transformers.Qwen3MoeConfig(
                **SIZES, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8
            ),
            {"embed_tokens": 0.3, "lm_head": 0.3, "gate": 0.3, "q_norm": 0, "norm": 0}
            | {"q_proj": (1, False), "gate_up_proj": (2, False), "down_proj": (1, False)},
        ),
        (
            transformers.GptOssConfig(
                **SIZES, num_key_value_heads=2, num_local_experts=4, intermediate_size=8
            ),
            {
                "router": 0.3,
                "sinks": 0,
                "gate_up_proj_bias": 0,
                "gate_up_proj": (1, True),
                "down_proj": (1, True),
            },
        ),
        (
            transformers.Phi3Config(
                **SIZES, num_key_value_heads=2, intermediate_size=8, tie_word_embeddings=True
            ),
            {"embed_tokens": 0.3, "qkv_proj": ((32, 16, 16), False), "gate_up_proj": (2, False)},
        ),
        (
            transformers.Llama4TextConfig(
                **SIZES, num_key_value_heads=2, num_local_experts=2, intermediate_size=8
            ),
            {"router": 0.3, "gate_up_proj": (2, True)},
        ),
        (transformers.GPT2Config(**SIZES), {"wpe": 0.3, "c_attn": (3, True), "c_fc": (1, True)}),
    ],
    ids=["qwen3-moe", "gpt-oss", "phi3", "llama4", "gpt2"],
)
def test_transformers_models(config, expected):
    with torch.device("meta"):
        found = sort(transformers.AutoModelForCausalLM.from_config(config))
    assert {name: found[name] for name in expected} == expected


def test_our_layer_a_convolution_and_a_frozen_weight():
    model = torch.nn.ModuleDict(
        {"moe": ng.moe.MoE(8, 4, 2, 1, shared_intermediate=4), "conv": torch.nn.Conv1d(8, 8, 3)}
    )
    model.moe.shared_down.requires_grad_(False)
    halves = dict.fromkeys(["gate_up", "shared_gate_up"], (2, False))
    assert sort(model) == {"router": 0.3, "down": (1, False), "conv": 0.3, "bias": 0} | halves


def test_wrappers_change_nothing():
    inner = {"head": torch.nn.Linear(4, 4), "gate": torch.nn.ModuleDict({"wg": torch.nn.Linear(4, 4)})}
    model = torch.nn.ModuleDict(inner)
    model.token = torch.nn.Parameter(torch.ones(1, 1, 4))
    wrapped = torch.compile(torch.nn.ModuleDict({"module": model}))
    assert sort(wrapped) == sort(model) == {"head": 0.3, "wg": 0.3, "bias": 0, "token": 0}


def test_it_needs_a_module():
    with pytest.raises(TypeError, match=r"must be an nn\.Module; got generator"):
        ng.optim.param_groups(torch.nn.Linear(2, 2).parameters())
