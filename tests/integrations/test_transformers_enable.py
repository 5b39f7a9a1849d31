"""`enable` on whole models, Llama 4 among them, and its report."""

import copy
import io
import types

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import narrowgauge as ng
from narrowgauge.integrations.transformers import enable, load
from support.compare import assert_all_near, assert_near, assert_same_bits
from support.paths import watching_paths
from support.problems import gaussian

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
TOKENS = torch.arange(48).view(2, 24)


def qwen(layers=1):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": layers, "num_experts": 4, "num_experts_per_tok": 2}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=16))


def llama4_config(top_k=1):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": top_k, "intermediate_size_mlp": 16}
    return transformers.Llama4TextConfig(**SIZES, **sizes, initializer_range=0.2)


def llama4(top_k=1):
    torch.manual_seed(0)
    return transformers.Llama4ForCausalLM(llama4_config(top_k))


def step(model, device="cpu"):
    output = model.to(device)(input_ids=TOKENS.to(device), labels=TOKENS.to(device))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return output.logits, *torch.autograd.grad(output.loss, trained)


def paths_of(model):
    with watching_paths() as paths:
        model(input_ids=TOKENS)
    return paths


def test_the_report_has_a_line_for_each_layer():
    model = qwen(layers=2)
    model.model.layers[1].mlp.experts.act_fn = nn.Mish()
    model.add_module("odd\x1b[2J\nexperts", nn.ModuleList([nn.Linear(2, 2)]))
    model.add_module("shared_experts", nn.Linear(2, 2))
    report = enable(model, recipe="mxfp8", exact=True)
    assert str(report).splitlines() == [
        "narrowgauge experts in mxfp8, exact: 1 fused, 1 unfused, 1 unchanged",
        "  model.layers.0.mlp.experts  fused",
        "  model.layers.1.mlp.experts  unfused: no ng.moe.Activation is known to equal the gate of "
        "Qwen3MoeExperts",
        r"  odd\x1b[2J\nexperts         unchanged: ModuleList is not on transformers' experts interface",
    ]
    assert paths_of(model) == [layer.path for layer in report.layers[:2]]
    model.set_experts_implementation("eager")
    assert paths_of(model) == []


def test_a_multimodal_model_inside_another_module():
    text = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    (layer,) = enable(nn.ModuleDict({"policy": torch.compile(model)})).layers
    assert layer.name.endswith("language_model.layers.0.mlp.experts")
    # As `generate` does around decoding.
    model.set_experts_implementation(model.get_experts_implementation())
    assert paths_of(model) == ["fused"]


@pytest.mark.parametrize("make", [qwen, llama4])
@pytest.mark.parametrize("is_switched_first", [False, True])
def test_peft_adapters_get_the_gradients_of_stock(make, is_switched_first):
    def adapt(model):
        torch.manual_seed(1)
        targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))

    model = make()
    model = model if is_switched_first else adapt(model)
    assert [layer.path for layer in enable(model, recipe="bf16").layers] == ["fused"]
    model = adapt(model) if is_switched_first else model
    assert paths_of(model) == ["fused"]
    assert_all_near(step(model), step(adapt(make())), 0.02)


def test_a_model_without_experts_that_we_can_take_is_refused():
    with pytest.raises(ValueError, match=r"Linear has none that narrowgauge can take$"):
        enable(nn.Linear(2, 2))
    config = transformers.SwitchTransformersConfig(
        vocab_size=8,
        d_model=8,
        d_ff=8,
        num_layers=2,
        num_decoder_layers=2,
        num_experts=2,
        num_sparse_encoder_layers=1,
    )
    with pytest.raises(ValueError, match="unchanged: SwitchTransformersExperts is not on"):
        enable(transformers.SwitchTransformersModel(config))


def test_experts_stored_in_fp8_are_refused():
    model = qwen()
    replace_with_fp8_linear(
        model, quantization_config=transformers.FineGrainedFP8Config(), pre_quantized=True
    )
    with pytest.raises(ValueError, match=r"Open it with narrowgauge\.integrations\.transformers\.load"):
        enable(model)
    assert "narrowgauge" not in model.config._experts_implementation


def test_a_subclass_that_bypasses_the_interface_is_not_reported_as_switched():
    experts = qwen().model.layers[0].mlp.experts
    experts.__class__ = type("Own", (type(experts),), {"forward": lambda self, x, ids, weights: x})
    with pytest.raises(ValueError, match="the forward of Own bypasses"):
        enable(experts)


def test_one_unknown_layer_leaves_those_of_its_config_unchanged():
    first, second = llama4(), qwen(layers=2)
    second.model.layers[1].mlp.experts.has_shift = True
    with pytest.raises(
        ValueError, match=r"switch together.*\n.*layers\.1\.mlp\.experts .* does with has_shift"
    ):
        enable(nn.ModuleList([first, second]))
    assert paths_of(first) == paths_of(second) == []
    second.model.layers[0].mlp.experts.has_shift = True
    report = enable(nn.ModuleList([first, second]))
    assert [layer.path for layer in report.layers] == ["fused", "unchanged", "unchanged"]
    assert (paths_of(first), paths_of(second)) == (["fused"], [])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": "int8"}, ValueError, "recipe must be one of .*; got 'int8'"),
        ({"exact": "no"}, TypeError, "exact must be True or False; got 'no'"),
        ({"model": "Qwen/Qwen3-30B-A3B"}, TypeError, r"model must be an nn\.Module; got str"),
    ],
)
def test_bad_input_changes_nothing(options, error, message):
    model = qwen()
    with pytest.raises(error, match=message):
        enable(**{"model": model} | options)
    assert paths_of(model) == []


# Llama 4


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_matches_stock_and_runs_only_the_chosen_experts(top_k, device, monkeypatch):
    slots, experts = [], ng.moe.experts
    monkeypatch.setattr(
        ng.moe,
        "experts",
        lambda x, ids, *rest, **options: slots.append(ids.numel()) or experts(x, ids, *rest, **options),
    )
    model = llama4(top_k)
    want = step(model, device)
    assert enable(model, recipe="bf16").layers == (("model.layers.0.feed_forward.experts", "fused", ""),)
    assert_all_near(step(model, device), want, 0.02)
    assert slots == [TOKENS.numel() * top_k]


def test_llama4_is_copied_pickled_and_saved_as_before(tmp_path):
    model, stock = llama4(), llama4()
    enable(model, recipe="nvfp4")
    enable(model, recipe="bf16")
    assert [type(each) for each in model.modules()] == [type(each) for each in stock.modules()]
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for name, each in (("ours", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    want = model(TOKENS).logits
    assert_near(want, stock(TOKENS).logits, 0.01)
    nn.init.zeros_(model.model.layers[0].feed_forward.experts.down_proj)
    for each in copies:
        assert_same_bits(each(TOKENS).logits, want)


def test_llama4_keeps_the_hooks_of_accelerate():
    model, calls, hook = llama4(), [], ModelHook()
    hook.post_forward = lambda module, output: calls.append(module) or output
    block = model.model.layers[0].feed_forward
    for module in (block, block.experts):
        add_hook_to_module(module, hook)
    enable(model)
    assert (paths_of(model), calls) == (["fused"], [block.experts, block])
    remove_hook_from_module(model, recurse=True)
    assert paths_of(model) == ["fused"]


@pytest.mark.parametrize("is_switched_first", [False, True])
def test_a_llama4_block_under_fsdp_takes_an_addition_in_place(is_switched_first):
    stock, block = (llama4().model.layers[0].feed_forward for _ in range(2))
    x = gaussian(9, 32, device="cpu", dtype=torch.float32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        steps = [
            lambda: fully_shard(block, mesh=dist.init_device_mesh("cpu", (1,))),
            lambda: enable(block, recipe="bf16"),
        ]
        for each in reversed(steps) if is_switched_first else steps:
            each()
        with watching_paths() as paths:
            for each in (stock, block):
                out, _ = each(x)
                out += x
                out.square().sum().backward()
        assert paths == ["fused"]
        assert_all_near(
            [w.grad.to_local() for w in block.parameters()], [w.grad for w in stock.parameters()], 0.02
        )
    finally:
        dist.destroy_process_group()


def test_a_llama4_block_with_another_forward_is_refused():
    block = Llama4TextMoe(llama4_config())
    block.forward = lambda x: x
    with pytest.raises(ValueError, match="has been replaced"):
        enable(block)
    assert "forward" not in vars(block.experts)


def test_a_llama4_block_compiles_as_one_graph_and_returns_no_view(device):
    block = llama4(top_k=2).model.layers[0].feed_forward.to(device)
    enable(block)
    x = gaussian(2, 9, 32, device=device, dtype=torch.float32)
    results = []
    for run in (torch.compile(block, fullgraph=True, backend="aot_eager"), block):
        with torch.autocast(device.type, torch.bfloat16):
            out, _ = run(x)
        assert (out.dtype, out._base) == (torch.bfloat16, None)
        results.append([out, *torch.autograd.grad(out.sum(), block.parameters())])
    assert_all_near(*results, 0.01)


def test_a_part_of_a_model_switches_alone():
    model = qwen(layers=3)
    enable(model.model.layers[1])
    assert paths_of(model) == ["fused"]
    enable(model)
    enable(model.model.layers[0], recipe="bf16")
    names = [layer.mlp.experts.config._experts_implementation for layer in model.model.layers]
    assert names == ["narrowgauge_bf16", "narrowgauge", "narrowgauge"]
    with pytest.raises(ValueError, match=r"give recipe=, .* they have \['bf16', 'fp8'\]"):
        enable(model)


@pytest.mark.parametrize("make", [qwen, llama4])
def test_what_is_left_out_stays_as_it_was(make, tmp_path):
    make().save_pretrained(tmp_path)
    model = load(tmp_path, recipe="mxfp8", exact=True)
    want = model(TOKENS).logits
    assert str(enable(model)).startswith("narrowgauge experts in mxfp8, exact:")
    assert_same_bits(model(TOKENS).logits, want)
    assert str(enable(model, exact=False)).startswith("narrowgauge experts in mxfp8:")
    assert str(enable(model, recipe="fp8")).startswith("narrowgauge experts in fp8:")


def test_a_forward_that_is_set_on_the_module_is_not_called_fused():
    experts = qwen().model.layers[0].mlp.experts
    experts.forward = types.MethodType(type(experts).forward.__wrapped__, experts)
    with pytest.raises(ValueError, match="bypasses transformers' experts interface"):
        enable(experts)
