"""`param_groups` inside other people's wrappers."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune

from narrowgauge.optim import Muon, param_groups
from narrowgauge.optim.groups import hidden_matrices

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
ADAMW, NO_DECAY = {"algorithm": "adamw"}, {"algorithm": "adamw", "weight_decay": 0.0}
WHOLE = {"split": 1, "transposed": False}


def classifier(family):
    configs = {
        "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
            **SIZES, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8
        ),
        "phi3": lambda: transformers.Phi3Config(
            **SIZES, num_key_value_heads=2, intermediate_size=8, pad_token_id=0
        ),
        "gpt2": lambda: transformers.GPT2Config(**SIZES),
    }
    return transformers.AutoModelForSequenceClassification.from_config(configs[family]())


def options(model, **keywords):
    """Of each parameter, frozen or not."""
    return {
        parameter: {key: value for key, value in group.items() if key != "params"}
        for group in param_groups(model.requires_grad_(), **keywords)
        for _, parameter in group["params"]
    }


def by_name(model, **keywords):
    found = options(model, **keywords)
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def in_every_module(wrap):
    def apply(model):
        for name, module in reversed(list(model.named_modules())[1:]):
            if not isinstance(module, nn.ModuleList):
                model.set_submodule(name, wrap(module))
        return model

    return apply


def on_every_matrix(change):
    def apply(model):
        for module in list(model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dim() > 1:
                    change(module, name)
        return model

    return apply


WRAPPERS = {
    "data parallel": lambda model: nn.DataParallel(model),
    "compiled": in_every_module(lambda module: torch.compile(module, backend="eager")),
    "checkpointed": in_every_module(checkpoint_wrapper),
    "parametrized": on_every_matrix(
        lambda module, name: parametrize.register_parametrization(module, name, nn.Identity())
    ),
    "pruned": on_every_matrix(prune.identity),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("family", ["qwen3-moe", "phi3", "gpt2"])
def test_wrappers_leave_the_groups_alone(family, wrapper):
    model = classifier(family)
    want = options(model)
    assert want[model.score.weight] == ADAMW
    got = options(WRAPPERS[wrapper](model))
    assert [got[parameter] for parameter in want] == list(want.values())


def holding(*linears, **others):
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in linears} | others)


def siglip():
    tower = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    return transformers.SiglipModel(transformers.SiglipConfig(text_config=tower, vision_config=tower))


class Dense(transformers.Conv1D):
    pass


# What release 401cf1f gives.
UNWRAPPED = {
    "block with an embedding": (
        lambda: holding("head", attention=holding("qkv", "output", positions=nn.Embedding(4, 4))),
        {"head": ADAMW, "attention.qkv": WHOLE, "attention.output": WHOLE, "attention.positions": ADAMW},
    ),
    "one block": (lambda: nn.Sequential(holding("up", "output")), {"0.up": WHOLE, "0.output": WHOLE}),
    "deep head": (
        lambda: holding(head=holding("dense", more=holding("dense"))),
        {"head.dense": ADAMW, "head.more.dense": WHOLE},
    ),
    "container": (lambda: holding(net=classifier("gpt2")), {"net.score": WHOLE}),
    "names that PEFT uses": (
        lambda: holding(
            base_model=holding(model=holding("score")),
            base_layer=holding("head"),
            modules_to_save=holding(first=holding("head")),
            gate_up=holding("original_module"),
        ),
        dict.fromkeys(
            [
                "base_model.model.score",
                "base_layer.head",
                "modules_to_save.first.head",
                "gate_up.original_module",
            ],
            WHOLE,
        ),
    ),
    "subclass": (lambda: holding(up=Dense(4, 4)), {"up": WHOLE}),
    "siglip": (siglip, {"text_model.head": WHOLE, "vision_model.head.attention.out_proj": WHOLE}),
}


@pytest.mark.parametrize("case", UNWRAPPED)
def test_a_model_without_wrappers_keeps_the_groups_of_the_release(case):
    build, expected = UNWRAPPED[case]
    got = by_name(model := build())
    assert {name: got[f"{name}.weight"] for name in expected} == expected
    assert got == by_name(model, unwrap=False)


@pytest.mark.parametrize(
    "config",
    [peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2), peft.IA3Config(task_type="SEQ_CLS")],
    ids=["prompt", "ia3"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_other_methods_of_peft_keep_the_head_too(config):
    wrapped = peft.get_peft_model(classifier("gpt2"), config)
    head = wrapped.score.modules_to_save["default"].weight
    assert options(wrapped)[head] == ADAMW
    assert options(wrapped, unwrap=False)[head] == WHOLE


def test_weight_norm_keeps_a_split_and_its_gain_is_a_vector():
    model = nn.ModuleDict({"gate_up_proj": parametrizations.weight_norm(nn.Linear(4, 6, bias=False))})
    assert list(by_name(model).values()) == [NO_DECAY, {"split": 2, "transposed": False}]


@pytest.mark.parametrize("adapter", ["default", "gate", "embed"])
@pytest.mark.parametrize(
    ("family", "config", "adapted"),
    [
        (
            "qwen3-moe",
            {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True},
            {"q_proj.lora_A": WHOLE, "q_proj.lora_B": WHOLE, "lora_magnitude_vector": NO_DECAY}
            | {"lora_embedding_A": ADAMW, "lora_embedding_B": ADAMW},
        ),
        (
            "qwen3-moe",
            {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]},
            {"experts.lora_": WHOLE, "experts.base_layer.lora_": WHOLE, "mlp.gate.lora_": ADAMW},
        ),
        (
            "phi3",
            {"target_modules": ["qkv_proj"], "modules_to_save": ["gate_up_proj", "embed_tokens", "norm"]},
            {"qkv_proj.lora_": WHOLE},
        ),
        (
            "gpt2",
            {"target_modules": ["c_attn"], "fan_in_fan_out": True, "trainable_token_indices": [1, 2]},
            {"c_attn.lora_": WHOLE, "trainable_tokens_delta": ADAMW},
        ),
    ],
    ids=["modules", "parameters", "saved", "tokens"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_gives_the_groups_of_the_unwrapped_model(family, config, adapted, adapter):
    model = classifier(family)
    want, named = options(model), by_name(model)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS", **config), adapter)
    trained = {parameter for parameter in wrapped.parameters() if parameter.requires_grad}
    assert {
        parameter for group in Muon(param_groups(wrapped)).param_groups for parameter in group["params"]
    } == trained
    matrices, got, seen = hidden_matrices(wrapped), options(wrapped), set()
    for name, parameter in wrapped.named_parameters():
        if parameter in want:
            expected = want[parameter]
        elif ".modules_to_save." in name:
            expected = named[
                name.removeprefix("base_model.model.").replace(f".modules_to_save.{adapter}", "")
            ]
        else:
            (part,) = (part for part in adapted if part in name)
            expected = adapted[part]
            seen.add(part)
        assert got[parameter] == expected, name
        assert (parameter in matrices) == ("split" in expected), name
    assert seen == set(adapted)
    assert got[wrapped.score.modules_to_save[adapter].weight] == ADAMW
