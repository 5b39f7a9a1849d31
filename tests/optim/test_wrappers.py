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


def options(model):
    """Of each parameter, frozen or not."""
    return {
        parameter: {key: value for key, value in group.items() if key != "params"}
        for group in param_groups(model.requires_grad_())
        for _, parameter in group["params"]
    }


def by_name(model):
    found = options(model)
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
    "container": lambda model: nn.ModuleDict({"net": model, "loss": nn.CrossEntropyLoss()}),
    "two models": lambda model: nn.ModuleList([model, nn.Linear(4, 4)]),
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


def test_a_container_finds_a_head_but_not_a_blocks_output():
    block = nn.ModuleDict({"up": nn.Linear(4, 4, bias=False), "output": nn.Linear(4, 4, bias=False)})
    model = nn.ModuleDict({"block": block, "head": nn.Linear(4, 4, bias=False)})
    assert list(by_name(nn.Sequential(nn.Sequential(model))).values()) == [WHOLE, WHOLE, ADAMW]
    model["tokens"] = nn.Embedding(4, 4)
    pair = nn.ModuleDict({"student": model, "probe": nn.Linear(4, 4, bias=False)})
    assert list(by_name(pair).values()) == [WHOLE, WHOLE, ADAMW, ADAMW, WHOLE]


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
