"""`export`, and readers that are not ours."""

import copy
import errno
import json
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import narrowgauge as ng
from narrowgauge.integrations.transformers import enable, export, exporting, load, split_experts
from narrowgauge.integrations.transformers.freezing import FROZEN
from support import checkpoints, tiny_models
from support.checkpoints import read_tensors
from support.compare import assert_near, assert_same_bits
from support.ranks import own_device

TOKENS = torch.arange(3, 27).view(2, 12)
RECIPES = {"fp8": "fp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4a16"}
EXPERTS = "model.layers.0.mlp.experts"


def model_of(family="qwen3_moe", **changes):
    sizes = {} if family == "qwen3_vl" else {"hidden_size": 256}
    return checkpoints.tiny_model(family, **sizes | changes).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits.cpu()


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert torch.equal(got[name].flatten().view(torch.uint8), want[name].flatten().view(torch.uint8)), (
            name
        )


def stacks(model):
    return {name: each for name, each in model.named_parameters() if each.dim() == 3 and "experts" in name}


@pytest.mark.parametrize(
    ("family", "format", "layout"),
    [
        *(("qwen3_moe", format, None) for format in FROZEN),
        *(("granite", format, None) for format in FROZEN),
        *(("mixtral", "nvfp4", "modelopt"), ("deepseek_v3", "fp8", None), ("nemotron_h", "mxfp4", None)),
        *(("gpt_oss", "mxfp4", None), ("llama4", "fp8", None), ("llama4", "nvfp4", None)),
        ("qwen3_vl", "mxfp4", None),
    ],
)
def test_the_bytes_are_the_weights_that_the_recipe_rounds(family, format, layout, tmp_path, device):
    model = model_of(family).to(device)
    enable(model, recipe=RECIPES[format])
    before = logits(model)
    report = export(model, tmp_path, format=format, layout=layout)
    assert_same_bits(logits(model), before)
    opened = load(tmp_path, recipe=RECIPES[format], device_map=device)
    assert {each.packing.format for each in stacks(opened).values()} == {FROZEN[format]}
    # `bfloat16()` has rounded the rotary frequencies, which are not saved.
    for name, buffer in opened.named_buffers():
        buffer.data = model.get_buffer(name) if "inv_freq" in name else buffer
    assert_same_bits(logits(opened), before)
    least, most = {"fp8": (0.02, 0.03), "mxfp4": (0.1, 0.13), "nvfp4": (0.08, 0.1)}[format]
    assert len(report.errors) == 2
    assert all(least < error < most for error in report.errors.values()), report


def test_float32_masters_are_rounded_as_autocast_rounds_them(tmp_path):
    model = model_of("deepseek_v3").float()
    for weight in model.parameters():
        weight.data *= 1.001
    enable(model, recipe="mxfp4")
    for dtype in (None, torch.float32):
        export(model, tmp_path / str(dtype), format="mxfp4", dtype=dtype)
        stored = read_tensors(tmp_path / str(dtype))
        want = ng.quantize(
            model.get_parameter(f"{EXPERTS}.down_proj")[1].to(dtype or torch.bfloat16), "mxfp4"
        )
        assert_same_bits(stored[f"{EXPERTS}.1.down_proj.weight_packed"], want.data.view(torch.uint8))
        assert stored["lm_head.weight"].dtype == (dtype or torch.bfloat16)
        assert stored["model.layers.0.mlp.gate.e_score_correction_bias"].dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "fp8"), ("mixtral", "fp8"), ("gpt_oss", "mxfp4")]
)
def test_transformers_reads_it(family, format, tmp_path):
    model = model_of(family)
    export(model, tmp_path, format=format, tokenizer=tiny_models.tokenizer())
    kind = transformers.FineGrainedFP8Config if format == "fp8" else transformers.Mxfp4Config
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=kind(dequantize=True), output_loading_info=True
    )
    assert not any(info.values()), info
    for name, weight in model.named_parameters():
        want = weight.detach()
        if name in stacks(model):
            want = ng.quantize(want, FROZEN[format], dim=-2 if family == "gpt_oss" else -1).dequantize(
                want.dtype
            )
        assert_near(theirs.get_parameter(name).cpu(), want, 0.004 if name in stacks(model) else 0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("ab").input_ids == [64, 65]


@pytest.mark.parametrize("family", ["qwen3_moe", "granite"])
def test_transformers_fills_its_fp8_experts(family, tmp_path):
    export(model := model_of(family), tmp_path)
    # Without a GPU, it would decode them instead.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        theirs, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()), info
    for name, weight in stacks(model).items():
        want = ng.quantize(weight, "fp8_128x128")
        assert_same_bits(theirs.get_parameter(name).data, want.data)
        assert_same_bits(theirs.get_parameter(f"{name}_scale_inv").data, want.scale)


@pytest.mark.parametrize(
    ("format", "preset", "calibration"),
    [("mxfp4", "MXFP4A16", None), ("nvfp4", "NVFP4A16", None), ("nvfp4", "NVFP4", [TOKENS])],
)
def test_compressed_tensors_reads_it(format, preset, calibration, tmp_path):
    theirs = pytest.importorskip("compressed_tensors", reason="needs compressed-tensors")
    enable(model := model_of(), recipe="bf16")
    export(model, tmp_path, format=format, calibration=calibration)
    config, stored = (
        theirs.QuantizationConfig.model_validate(quantization_config(tmp_path)),
        read_tensors(tmp_path),
    )
    (scheme,), usual = (
        config.config_groups.values(),
        theirs.quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    for part in ("weights", "input_activations"):
        got, want = (getattr(each, part) for each in (scheme, usual))
        ignored = {"observer", "zp_dtype"}
        assert (got and got.model_dump(exclude=ignored)) == (want and want.model_dump(exclude=ignored))
    compressor = theirs.BaseCompressor.get_value_from_registry(config.format)
    gate, up = ng.quantize(model.get_parameter(f"{EXPERTS}.gate_up_proj"), format).dequantize()[2].chunk(2)
    for name, want in (("gate_proj", gate), ("up_proj", up)):
        own = {key.rpartition(".")[2]: each for key, each in stored.items() if f"{EXPERTS}.2.{name}" in key}
        assert set(own) == set(compressor.compression_param_names(scheme)) | (
            {"input_global_scale"} if calibration else set()
        )
        assert_near(compressor.decompress(own, scheme)["weight"], want, 0.004)
    linears = {
        name.removesuffix(".weight")
        for name, each in stored.items()
        if each.dim() == 2 and name.endswith(".weight")
    }
    assert set(config.ignore) == linears


@pytest.mark.parametrize(
    ("format", "layout", "wanted"),
    [
        ("fp8", None, {"weight": ("float8_e4m3fn", 256, 128), "weight_scale_inv": ("float32", 2, 1)}),
        ("mxfp4", None, {"weight_packed": ("uint8", 256, 64), "weight_scale": ("uint8", 256, 4)}),
        (
            "nvfp4",
            None,
            {"weight_packed": ("uint8", 256, 64), "weight_scale": ("float8_e4m3fn", 256, 8)}
            | {"weight_global_scale": ("float32", 1), "input_global_scale": ("float32", 1)},
        ),
        (
            "nvfp4",
            "modelopt",
            {"weight": ("uint8", 256, 64), "weight_scale": ("float8_e4m3fn", 256, 8)}
            | {"weight_scale_2": ("float32",), "input_scale": ("float32",)},
        ),
    ],
)
def test_an_expert_has_the_tensors_that_vllms_loaders_make_room_for(format, layout, wanted, tmp_path):
    enable(model := model_of("mixtral"))
    export(model, tmp_path, format=format, layout=layout, calibration=[TOKENS] if format == "nvfp4" else None)
    stored, prefix = read_tensors(tmp_path), "model.layers.0.block_sparse_moe.experts.3."
    own = {name.removeprefix(prefix + "w2."): each for name, each in stored.items() if prefix + "w2." in name}
    assert {name: (str(each.dtype)[6:], *each.shape) for name, each in own.items()} == wanted
    for name in (each for each in own if own[each].numel() == 1 and format == "nvfp4"):
        assert stored[f"{prefix}w1.{name}"] == stored[f"{prefix}w3.{name}"]
    index = json.loads((tmp_path / checkpoints.INDEX).read_text())
    assert index["weight_map"].keys() == stored.keys()
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in stored.values())


@pytest.mark.parametrize(
    ("family", "source", "format"),
    [
        ("qwen3_moe", "deepseek", "fp8"),
        ("mixtral", "compressed-nvfp4", "nvfp4"),
        ("deepseek_v3", "modelopt-nvfp4", "nvfp4"),
        ("gpt_oss", "gpt-oss", "mxfp4"),
    ],
)
def test_an_untouched_narrow_checkpoint_comes_back_the_same(family, source, format, tmp_path):
    checkpoints.tiny_model(family, width=96, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    narrow, _ = checkpoints.write(tmp_path / "model", tmp_path, source, is_transposed=family == "gpt_oss")
    stored = read_tensors(narrow)
    for name in (name for name in stored if name.endswith("weight_global_scale")):
        # One that two reciprocals change.
        while 1 / (1 / stored[name]) == stored[name] and stored[name].frexp().mantissa > 0.75:
            stored[name] = stored[name].nextafter(torch.tensor(0.0))
    # As in the published ones.
    stored |= {name: each.float() for name, each in stored.items() if "e_score" in name}
    checkpoints.write_tensors(narrow, stored)
    layout = "modelopt" if source.startswith("modelopt") else None
    report = export(load(narrow), tmp_path / "out", format=format, layout=layout)
    assert set(report.errors.values()) == {0}
    assert_same_tensors(
        read_tensors(tmp_path / "out"),
        {k: v for k, v in stored.items() if ".input_" not in k or "layernorm" in k},
    )


@pytest.mark.parametrize(("change", "dtype"), [(0, torch.bfloat16), (2**-12, torch.float32)])
def test_a_tensor_that_loading_widens_stays_wide_only_if_it_needs_the_bits(change, dtype, tmp_path):
    checkpoints.tiny_model("deepseek_v3", width=96, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    stored, name = read_tensors(tmp_path / "model"), "model.layers.0.mlp.gate.e_score_correction_bias"
    (tmp_path / "model" / "model.safetensors").unlink()
    checkpoints.write_tensors(tmp_path / "model", stored | {name: torch.ones(4, dtype=torch.bfloat16)})
    model = load(tmp_path / "model")
    assert model.state_dict()[name].add_(change).dtype == torch.float32
    export(model, tmp_path / "out", format="nvfp4")
    assert_same_bits(read_tensors(tmp_path / "out")[name], torch.full([4], 1.0 + change, dtype=dtype))


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, tiny_models.lora(**options)).eval()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
@pytest.mark.parametrize("frozen", [None, "mxfp4"])
def test_adapters_are_merged_in_float32_and_rounded_once(family, frozen, tmp_path):
    model, wide = model_of(family), model_of(family).float()
    enable(model, frozen=frozen)
    for name, weight in stacks(model).items() if frozen else ():
        wide.get_parameter(name).data.copy_(weight.dequantize())
    model, wide = (adapted(each, modules_to_save=["lm_head"]) for each in (model, wide))
    wide.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, strict=False)
    for each in (model, wide):
        each.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    export(model, tmp_path / "ours", format="mxfp4")
    export(wide.merge_and_unload(), tmp_path / "theirs", format="mxfp4", dtype=torch.float32)
    ours, theirs = read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name, want in theirs.items():
        # Sums in another order break a few ties. By way of bfloat16, 1% of the bytes would differ.
        assert (ours[name] != want.to(ours[name].dtype)).float().mean() < 0.001, name


def test_a_head_that_training_has_untied_is_written(tmp_path):
    export(model_of("granite"), tmp_path / "tied")
    assert "lm_head.weight" not in read_tensors(tmp_path / "tied")
    with pytest.warns(match="tie"):
        model = adapted(model_of("granite"), target_modules=["lm_head"], target_parameters=None)
    export(model, tmp_path / "apart")
    assert_near(logits(load(tmp_path / "apart", recipe="bf16")), logits(model), 0.05)


def test_static_scales_follow_the_largest_input_of_each_projection(tmp_path):
    model, inputs = model_of(), []
    experts = model.get_submodule(EXPERTS)
    with pytest.raises(
        ValueError, match=r"no batch of the calibration reached .*gate_up_proj.* enable or load"
    ):
        export(model, tmp_path, format="nvfp4", calibration=[TOKENS])
    enable(model.train(), recipe="bf16")
    experts.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].float()))
    export(model, tmp_path, format="nvfp4", calibration=iter([TOKENS, {"input_ids": TOKENS + 40}]))
    x, stored = torch.cat(inputs), read_tensors(tmp_path)
    # Each token takes every expert.
    gate, up = (x @ experts.gate_up_proj.float().mT).chunk(2, -1)
    for name, values in (("up_proj", x), ("down_proj", torch.nn.functional.silu(gate) * up)):
        assert_near(stored[f"{EXPERTS}.1.{name}.input_global_scale"], 2688 / values.abs().max()[None], 0.02)
    assert model.training
    assert enable(model).layers[0].path == "fused"


def export_from_shards(group, folder, frozen, is_split):
    mesh = DeviceMesh.from_group(group, own_device().type)
    model = model_of().to(own_device())
    enable(model, recipe="bf16", frozen=frozen)
    whole = adapted(copy.deepcopy(model))
    if is_split:
        split_experts(model, mesh, capacity=256)
    model = adapted(model)
    fully_shard(model, mesh=mesh, ignored_params=set(stacks(model).values()) if is_split else None)
    options = {"format": "nvfp4", "calibration": [TOKENS]}
    report = export(model, f"{folder}/sharded", **options)
    assert report.errors == export(whole, f"{folder}/{group.rank()}", **options).errors
    with pytest.raises(FileExistsError):
        export(model, f"{folder}/sharded")
    with (
        mock.patch.object(exporting, "save_file", side_effect=OSError("no room")),
        pytest.raises(Exception, match="no room"),
    ):
        export(model, f"{folder}/full")


@pytest.mark.xdist_group("trainer")
@pytest.mark.parametrize(
    ("frozen", "is_split"), [(None, False), ("nvfp4", False), (None, True), ("nvfp4", True)]
)
def test_sharded_and_split_models_are_gathered(frozen, is_split, trainer_ranks, tmp_path):
    trainer_ranks(2).run(export_from_shards, [()] * 2, folder=str(tmp_path), frozen=frozen, is_split=is_split)
    assert_same_tensors(read_tensors(tmp_path / "sharded"), read_tensors(tmp_path / "0"))
    assert not list((tmp_path / "full").iterdir())


def with_nan(name):
    def spoil(model):
        model.get_parameter(name).data.view(-1)[5] = torch.nan
        return model

    return spoil


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (
            lambda: model_of(width=96),
            {},
            r"whole blocks of 128 outputs .*experts\.gate_up_proj has 96 by 256",
        ),
        (lambda: model_of(width=48), {"format": "mxfp4"}, r"32 inputs; .*experts\.down_proj has 256 by 48"),
        (lambda: with_nan(f"{EXPERTS}.down_proj")(model_of()), {}, r"experts\.down_proj must be finite"),
        (lambda: with_nan("lm_head.weight")(model_of()), {}, r"lm_head\.weight must be finite"),
        (
            lambda: with_nan("base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight")(
                adapted(model_of())
            ),
            {},
            r"an adapter of .*q_proj\.weight must be finite",
        ),
        (lambda: adapted(model_of(), target_parameters=None, use_dora=True), {}, "only plain LoRA"),
        (lambda: model_of("gpt_oss"), {}, 'only in "mxfp4"'),
        (lambda: model_of().to("meta"), {}, "has no values"),
        (lambda: torch.nn.Linear(2, 2), {}, "a model of transformers; got Linear"),
        (model_of, {"format": "int4"}, "format must be one of"),
        (model_of, {"layout": "modelopt"}, 'needs the format "nvfp4"'),
        (model_of, {"calibration": [TOKENS]}, "fp8 takes no calibration"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(make, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(make(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_may_hold_other_files_but_no_model(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / "model-00007-of-00009.safetensors").write_text("from a killed export")
    export(model_of(), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert (before["README.md"], len(before)) == (b"mine", 6)
    with pytest.raises(FileExistsError, match="already holds a model"):
        export(model_of(), tmp_path, format="nvfp4")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_at_no_moment_does_a_part_look_like_the_whole(tmp_path):
    """What a kill would leave is what the folder holds at that moment."""
    seen, flush = [], ng.core.files.flush_to_disk

    def watch(path):
        seen.append({each.name for each in tmp_path.iterdir()} - {".partial"})
        flush(path)

    full = mock.Mock(**{"save_pretrained.side_effect": OSError(errno.ENOSPC, "No space left on device")})
    with pytest.raises(OSError, match="No space"):
        export(model_of(), tmp_path, tokenizer=full)
    assert not list(tmp_path.iterdir())
    with mock.patch.object(ng.core.files, "flush_to_disk", watch):
        export(model_of(), tmp_path)
    assert [len(names) for names in seen if "config.json" in names] == [5]
    assert [len(names) for names in seen if checkpoints.INDEX in names] == [4, 5]
