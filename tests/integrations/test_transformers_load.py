"""`load`, on checkpoints from an independent writer, beside the eager model on their decoded values."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

import narrowgauge as ng
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import enable, freezing, load
from support import checkpoints
from support.checkpoints import INDEX, LAYOUTS, edit_config, read_tensors, tiny_model, write_tensors
from support.compare import assert_near, assert_same_bits, assert_same_cast

EXPERTS = "model.layers.0.mlp.experts"
UP = f"{EXPERTS}.2.up_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def save(family, width=128, **changes):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family, width=width, **changes).save_pretrained(folder)
        if family == "qwen3_vl":  # As it was released: (E, in, out).
            tensors = read_tensors(folder)
            for name in (name for name in tensors if ".experts." in name):
                is_turned = tensors[name].shape[1] == (width if name.endswith("down_proj") else 160)
                tensors[name] = tensors[name] if is_turned else tensors[name].mT
            write_tensors(folder, tensors, 1)
        return folder

    return save


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    @functools.cache
    def write(family, layout, width=128, **changes):
        source, folder = plain(family, width, **changes), tmp_path_factory.mktemp(layout)
        return checkpoints.write(
            source, folder, layout, is_transposed=family in ("gpt_oss", "llama4", "qwen3_vl")
        )

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda layout="deepseek": shutil.copytree(written("qwen3_moe", layout)[0], tmp_path / layout)


def eager(folder, **keywords):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **keywords)


def logits_and_gradient(model):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(1, 24, 160, generator=generator).to(model.device, model.dtype).requires_grad_()
    logits = model(inputs_embeds=x, use_cache=False).logits
    return logits, *torch.autograd.grad(logits, x, torch.randn(logits.shape, generator=generator).to(logits))


def assert_same_values(model, reference):
    wanted = reference.state_dict()
    assert model.state_dict().keys() == wanted.keys()
    for name, weight in model.state_dict().items():
        # The product of NVFP4's three factors is rounded in another order.
        assert_near(weight.dequantize() if is_frozen(weight) else weight, wanted[name], 3e-7)


def formats(model):
    return {name: weight.packing.format for name, weight in model.named_parameters() if is_frozen(weight)}


@pytest.mark.parametrize(
    ("family", "layout", "width"),
    [
        *[("qwen3_moe", layout, 128) for layout in LAYOUTS if layout != "gpt-oss"],
        ("qwen3_moe", "deepseek", 160),
        ("mixtral", "compressed-channels", 96),
        ("deepseek_v3", "deepseek", 128),
        ("deepseek_v4", "deepseek-v4-mxfp4", 64),
        ("nemotron_h", "modelopt-nvfp4", 64),
        ("granite", "deepseek", 96),
        ("granite", "compressed-nvfp4", 64),
        ("gpt_oss", "gpt-oss", 160),
        ("llama4", "modelopt-tensors", 96),
        ("qwen3_vl", "deepseek", 192),
    ],
)
def test_a_checkpoint_keeps_its_values_and_passes_gradients(family, layout, width, written, device):
    narrow, decoded = written(family, layout, width)
    model, info = load(
        narrow, recipe="bf16", dtype=torch.float32, device_map=device, output_loading_info=True
    )
    reference = eager(decoded, device_map=device)
    assert not any(info.values())
    assert_same_values(model, reference)
    stacks = {format for name, format in formats(model).items() if ".experts." in name}
    assert stacks == {LAYOUTS[layout].format}
    dense = [
        module for module in model.modules() if isinstance(module, nn.Linear) and is_frozen(module.weight)
    ]
    assert bool(dense) == bool(LAYOUTS[layout].dense)
    for got, want in zip(logits_and_gradient(model), logits_and_gradient(reference), strict=True):
        assert_near(got, want, 0.03)


@pytest.mark.parametrize(
    ("layout", "width", "parts"),
    [("deepseek", 128, 1), ("deepseek", 160, 2), ("modelopt-nvfp4", 128, 1), ("compressed-nvfp4", 128, 2)],
)
def test_gate_and_up_keep_their_bytes_and_are_joined_where_they_can_be(layout, width, parts, written, device):
    folder, _ = written("qwen3_moe", layout, width)
    weight = load(folder, device_map=device).get_parameter(f"{EXPERTS}.gate_up_proj")
    assert (len(weight.parts), weight.shape, weight.dtype) == (parts, (4, 2 * width, 160), torch.bfloat16)
    stored = read_tensors(folder)[UP + "_packed" * layout.startswith("compressed")]
    assert_same_bits(weight.parts[-1].data.view(torch.uint8)[2, -width:], stored.view(torch.uint8))
    assert weight.packed.nbytes < 1.15 * 8 * stored.nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantized_load_reads_every_layout(layout, written):
    family, name = ("gpt_oss", f"{EXPERTS}.down_proj") if layout == "gpt-oss" else ("qwen3_moe", UP)
    narrow, decoded = written(family, layout, 160 if layout == "gpt-oss" else 128)
    q, want = ng.Quantized.load(narrow, name), read_tensors(decoded)[name]
    assert q.format == LAYOUTS[layout].format
    assert_near(q.dequantize(), want.mT if layout == "gpt-oss" else want, 3e-7)
    for suffix in {"gpt-oss": ["_blocks"], "compressed-nvfp4": ["_packed"]}.get(layout, []):
        assert_same_cast(ng.Quantized.load(narrow, name + suffix), q)


def test_the_writer_agrees_with_transformers_own_loaders(written):
    for family, layout, changes, config in (
        # Its FP8 loader takes whole blocks only.
        ("qwen3_moe", "deepseek", {"hidden_size": 256}, transformers.FineGrainedFP8Config(dequantize=True)),
        ("gpt_oss", "gpt-oss", {"width": 160}, transformers.Mxfp4Config(dequantize=True)),
    ):
        narrow, decoded = written(family, layout, **changes)
        theirs = eager(narrow, quantization_config=config, experts_implementation="narrowgauge").state_dict()
        for name, want in eager(decoded).state_dict().items():
            assert_near(theirs[name], want, 0.004)


@pytest.mark.parametrize(
    ("family", "frozen"),
    [("qwen3_moe", "fp8"), ("mixtral", "nvfp4"), ("gpt_oss", "mxfp4"), ("qwen3_vl", "nvfp4")],
)
def test_narrowing_while_loading_is_narrowing_afterwards(family, frozen, plain, device, monkeypatch):
    folder = plain(family, 160 if family == "gpt_oss" else 96)
    whole = load(folder, device_map=device)
    assert not formats(whole)
    enable(whole, frozen=frozen)
    # Three of the four experts at a time, or fewer.
    for name in ("_CHUNK", "_CPU_CHUNK"):
        monkeypatch.setattr(freezing, name, 3 * 96 * 160)
    model = load(folder, frozen=frozen, device_map=device)
    assert len(formats(model)) == 2
    for name in formats(model):
        assert_same_cast(model.get_parameter(name).quantized, whole.get_parameter(name).quantized)
    for got, want in zip(logits_and_gradient(model), logits_and_gradient(whole), strict=True):
        assert_same_bits(got, want)


def test_frozen_rounds_a_narrow_checkpoint_again_only_to_change_its_format(written, device):
    narrow, decoded = written("qwen3_moe", "compressed-channels")
    assert set(formats(load(narrow, frozen="fp8")).values()) == {"fp8_1x128"}
    model, name = load(narrow, frozen="nvfp4", device_map=device), f"{EXPERTS}.gate_up_proj"
    assert formats(model)[QUERY] == "fp8_1x128"
    want = ng.quantize(eager(decoded, device_map=device).get_parameter(name), "nvfp4")
    assert_same_cast(model.get_parameter(name).quantized, want)


def test_llama4_s_stacks_may_be_stored_expert_by_expert(plain, tmp_path):
    source = shutil.copytree(plain("llama4", 96), tmp_path / "source")
    tensors, prefix = read_tensors(source), "model.layers.0.feed_forward.experts"
    gate_up, down = (tensors.pop(f"{prefix}.{name}") for name in ("gate_up_proj", "down_proj"))
    for name, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, -1), down), strict=True):
        tensors |= {f"{prefix}.{expert}.{name}_proj.weight": w.T for expert, w in enumerate(stack)}
    write_tensors(source, tensors, 1)
    model = load(checkpoints.write(source, tmp_path, "compressed-channels")[0])
    assert_near(model.get_parameter(f"{prefix}.gate_up_proj").dequantize(), gate_up, 0.04)
    assert_near(model.get_parameter(f"{prefix}.down_proj").dequantize(), down, 0.04)


def test_keywords_act_as_in_from_pretrained(written, tmp_path):
    folder = shutil.copytree(
        written("granite", "deepseek", num_hidden_layers=2)[0], tmp_path / "repo" / "sub"
    )
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(folder)
    keywords = {
        "num_hidden_layers": 1,
        "attn_implementation": "eager",
        "dtype": "float16",
        "device_map": "auto",
    }
    model = load(folder.parent, subfolder="sub", recipe="bf16", exact=True, **keywords)
    assert (len(model.model.layers), model.config._attn_implementation) == (1, "eager")
    assert model.config._experts_implementation == "narrowgauge_bf16_exact"
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.name_or_path == model.config.name_or_path == str(folder.parent)
    assert not model.training
    assert model.generate(torch.tensor([[5, 6]], device=model.device)).shape == (1, 5)


def test_device_map_goes_by_the_narrow_sizes(written):
    folder, _ = written("qwen3_moe", "modelopt-nvfp4")
    floats = 2 * sum(weight.numel() for weight in load(folder).parameters())
    load(folder, device_map="auto", max_memory={"cpu": floats * 3 // 4})
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        load(folder, device_map="auto", max_memory={"cpu": floats // 8})


def test_a_hub_name_is_found_in_the_cache_by_its_revision(written, tmp_path):
    repo = tmp_path / "models--someone--tiny"
    (repo / "refs").mkdir(parents=True)
    for branch, commit, layout in (("main", "a" * 40, "deepseek"), ("four", "b" * 40, "modelopt-nvfp4")):
        shutil.copytree(written("qwen3_moe", layout)[0], repo / "snapshots" / commit)
        (repo / "refs" / branch).write_text(commit)
    for keywords, format in (({}, "fp8_128x128"), ({"revision": "four"}, "nvfp4")):
        model = load("someone/tiny", cache_dir=tmp_path, local_files_only=True, **keywords)
        assert (model.name_or_path, set(formats(model).values())) == ("someone/tiny", {format})


def test_a_checkpoint_needs_no_quantization_config_or_dtype(copy_of):
    edit_config(folder := copy_of("modelopt-nvfp4"), quantization_config=None, dtype=None)
    with torch.inference_mode():
        model = load(folder)
    assert (model.dtype, set(formats(model).values())) == (torch.bfloat16, {"nvfp4"})


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("modelopt-blocks", {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}),
        ("modelopt-nvfp4", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_modelopt_s_other_spellings(layout, config, copy_of):
    edit_config(folder := copy_of(layout), quantization_config=config)
    assert set(formats(load(folder)).values()) == {LAYOUTS[layout].format}


def test_deepseek_v4_s_own_names_and_its_extra_prediction_layer(written, tmp_path):
    narrow, decoded = written("deepseek_v4", "deepseek-v4-mxfp4", 64)
    folder, tensors = shutil.copytree(narrow, tmp_path / "released"), {}
    for name, tensor in read_tensors(narrow).items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        tensors |= dict.fromkeys([name, name.replace("layers.0", "mtp.0")], tensor)
    write_tensors(folder, tensors)
    assert_same_values(load(folder, dtype=torch.float32), eager(decoded))


def test_a_narrow_output_layer_is_decoded_for_losses_that_read_its_weight(copy_of):
    tensors = read_tensors(folder := copy_of("modelopt-nvfp4"))
    stored, values = LAYOUTS["modelopt-nvfp4"].experts("lm_head.weight", tensors["lm_head.weight"].float())
    write_tensors(folder, tensors | stored)
    assert_near(load(folder, dtype=torch.float32).lm_head.weight, values, 3e-7)


def test_a_weight_that_mamba_s_kernels_read_is_decoded(tmp_path):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 16}
    model = tiny_model("nemotron_h", num_hidden_layers=2, layers_block_type=["mamba", "moe"], **mamba)
    model.save_pretrained(tmp_path / "plain")
    narrow, decoded = checkpoints.write(tmp_path / "plain", tmp_path, "modelopt-tensors")
    model = load(narrow, dtype=torch.float32)
    mixer = model.model.layers[0].mixer
    assert (is_frozen(mixer.in_proj.weight), is_frozen(mixer.out_proj.weight)) == (True, False)
    assert_same_values(model, eager(decoded))


def test_a_plain_checkpoint_stays_trainable_and_is_saved_as_it_was(plain, tmp_path):
    model = load(folder := plain("mixtral", 96))
    assert model.config._experts_implementation == "narrowgauge"
    assert all(weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == read_tensors(folder).keys()


def without(*prefixes):
    return lambda tensors: {name: each for name, each in tensors.items() if not name.startswith(prefixes)}


def changing(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("deepseek", without(UP + "_scale"), f"no tensor '{UP}_scale_inv'; the scale of '{UP}' is missing"),
        ("deepseek", without(QUERY + "_scale"), f"no tensor '{QUERY}_scale_inv'"),
        ("deepseek", without(UP), f"no tensor '{UP}': expert 2 of {EXPERTS}.gate_up_proj is missing"),
        ("deepseek", without(f"{EXPERTS}.3"), rf"no tensor '{EXPERTS}.3.\w+.weight': expert 3"),
        ("deepseek", without(EXPERTS), f"no tensors for '{EXPERTS}.gate_up_proj'"),
        ("deepseek", without("model.norm"), "no tensor for 'model.norm.weight', which would be left random"),
        ("deepseek", without(QUERY), f"no tensor for '{QUERY}'"),
        (
            "deepseek",
            changing(UP + "_scale_inv", torch.t),
            rf"'{UP}_scale_inv' must have shape \(1, 2\).*got \(2, 1\)",
        ),
        ("deepseek", changing(UP + "_scale_inv", torch.sum), r"must have shape \(1, 2\).*got \(\)"),
        (
            "deepseek",
            changing(UP + "_scale_inv", torch.Tensor.int),
            f"'{UP}_scale_inv' in .* must be floating",
        ),
        ("deepseek", changing(UP, torch.Tensor.bfloat16), f"'{UP}' in .* must be torch.float8_e4m3fn"),
        ("deepseek", changing(UP, lambda w: w[:64]), rf"'{UP}' in .* must hold \(128, 160\) elements"),
        (
            "deepseek",
            changing("model.norm.weight", lambda w: w[:1]),
            r"'model.norm.weight'.* must have shape \(160,\)",
        ),
        (
            "deepseek",
            lambda t: without(UP)(t) | {UP: t[UP].bfloat16()},
            f"one format; '{UP}' in .* is floats",
        ),
        ("deepseek", changing(UP.replace("2", "4"), lambda _: torch.ones(128, 160)), "one too many"),
        (
            "deepseek",
            changing("a.qweight", lambda _: torch.ones(2, 2).int()),
            "'a.qweight' in .* GPTQ or AWQ",
        ),
        ("modelopt-nvfp4", without(UP + "_scale_2"), f"no tensor '{UP}_scale_2'; the second scale"),
        ("modelopt-nvfp4", changing(UP + "_scale_2", lambda s: s.repeat(2)), "one value for each matrix"),
        (
            "modelopt-nvfp4",
            changing(UP + "_scale", torch.Tensor.float),
            f"'{UP}_scale' in .*got torch.float32",
        ),
        ("modelopt-nvfp4", changing(UP + "_scale", lambda s: s[:, :5]), r"must have shape \(128, 10\)"),
        (
            "modelopt-nvfp4",
            changing(UP.replace("weight", "pre_quant_scale"), lambda _: torch.ones(160)),
            "is in AWQ",
        ),
        (
            "compressed-nvfp4",
            changing(UP + "_global_scale", torch.zeros_like),
            f"'{UP}_global_scale' in .* must give finite weights; got 0",
        ),
        ("compressed-nvfp4", without(UP + "_global"), f"no tensor '{UP}_global_scale'"),
        ("compressed-nvfp4", changing(UP + "_packed", lambda w: w.view(torch.int32)), "packed integers"),
    ],
)
def test_a_bad_tensor_is_named(layout, damage, message, copy_of):
    folder = copy_of(layout)
    write_tensors(folder, damage(read_tensors(folder)))
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("frozen", [None, "fp8"])
@pytest.mark.parametrize(("lost", "message"), [(UP, f"no tensor '{UP}'"), ("lm_head", "'lm_head.weight'")])
def test_no_weight_of_a_plain_checkpoint_is_left_random(lost, message, frozen, plain, tmp_path):
    folder = shutil.copytree(plain("qwen3_moe"), tmp_path / "plain")
    write_tensors(folder, without(lost)(read_tensors(folder)), 1)
    with pytest.raises(ValueError, match=message):
        load(folder, frozen=frozen)


def test_a_bad_file_is_named_with_its_tensor(copy_of):
    folder = copy_of()
    shard, index = folder / "model-1.safetensors", json.loads((folder / INDEX).read_text())
    index["weight_map"][UP] = index["weight_map"][UP + "_scale_inv"]
    good, whole = (folder / INDEX).read_text(), shard.read_bytes()
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"has no tensor '{UP}', though the index says so"):
        load(folder)
    (folder / INDEX).write_text(good)
    for content, message in (
        (whole[:-9], rf"is cut short.*it has {len(whole) - 9:,} of {len(whole):,} bytes, and ends in '\w+\."),
        (whole[:40], "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", ".*a Git LFS pointer"),
    ):
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model-1\.safetensors' {message}"):
            load(folder)
    shard.unlink()
    with pytest.raises(
        FileNotFoundError, match=r"the shard that holds '\w+\..*' is missing: .*model-1\.safe"
    ):
        load(folder)
    (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors nor"):
        load(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "is in GPTQ, a format that narrowgauge cannot train"),
        ({"quant_method": "awq"}, "is in AWQ"),
        ({"load_in_4bit": True}, "is in bitsandbytes"),
        (
            checkpoints.compressed_tensors(4, "group", type="int"),
            "compressed-tensors scheme 'int4', a format",
        ),
        (checkpoints.compressed_tensors(8, "block", block_structure=[64, 64]), r"must be \[128, 128\]"),
        (checkpoints.compressed_tensors(4, "group") | {"transform_config": {"u": 1}}, "rotated weights"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's 'W4A8_AWQ'"),
        ({"quant_method": "new\x1b[2J"}, r"is unknown: quant_method must be one of .*got 'new\\x1b"),
        (checkpoints.BLOCKS | {"weight_block_size": [96, 96]}, r"weight_block_size .* got \[96, 96\]"),
        ("fp8", "must be an object"),
    ],
)
def test_a_format_that_we_cannot_train_is_named(config, message, copy_of):
    edit_config(folder := copy_of(), quantization_config=config)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_bad_arguments_are_named(plain, tmp_path):
    folder = plain("qwen3_moe", 48)
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    for path, keywords, error, message in (
        (folder, {"hidden_act": "SILU"}, ValueError, "names 'SILU', which Qwen3MoeForCausalLM does not know"),
        (folder, {"frozen": "int4"}, ValueError, "frozen must be one of"),
        (folder, {"frozen": "mxfp4"}, ValueError, f"multiple of 32 inputs; {EXPERTS}.down_proj has 48"),
        (folder, {"frozen": "fp8", "variant": "a"}, TypeError, "takes no variant"),
        (folder, {"experts_implementation": "eager"}, TypeError, "recipe= and exact= choose it"),
        (folder / "model.safetensors", {}, NotADirectoryError, "must be a model's folder"),
        (tmp_path / "absent", {}, FileNotFoundError, "there is no folder"),
        (tmp_path, {}, FileNotFoundError, "has no config.json"),
        (tmp_path / "dense", {}, ValueError, "LlamaForCausalLM has none that narrowgauge can take"),
    ):
        with pytest.raises(error, match=message):
            load(path, **keywords)


def test_what_transformers_own_loaders_would_open_wrongly_names_load(written, monkeypatch):
    message = r"narrowgauge\.integrations\.transformers\.load\(path\)"
    # It does not know ModelOpt, and would take the elements without their scales.
    folder, _ = written("qwen3_moe", "modelopt-blocks")
    with pytest.raises(ValueError, match=message):
        eager(folder, experts_implementation="narrowgauge")
    with pytest.raises(ValueError, match=message):
        enable(eager(folder))
    # With a GPU it keeps FP8, in layers that have no backward.
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *arguments, **keywords: None)
    folder, _ = written("qwen3_moe", "deepseek", hidden_size=256)
    with pytest.raises(ValueError, match=message):
        eager(folder, experts_implementation="narrowgauge")
    model = eager(folder)
    for part in (model, model.model.layers[0].mlp):
        with pytest.raises(ValueError, match=message):
            enable(part)
    model.config._experts_implementation = "narrowgauge"
    with pytest.raises(ValueError, match=message):
        model.model.layers[0].mlp(torch.ones(1, 2, 256))


def test_modelopt_without_a_quantization_config_names_load(copy_of):
    """Its older exports have only hf_quant_config.json, so transformers takes the elements for the values."""
    config = json.loads(((folder := copy_of("modelopt-tensors")) / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"transformers\.load\(path\)"):
        eager(folder, experts_implementation="narrowgauge")
    with pytest.raises(ValueError, match=r"transformers\.load\(path\)"):
        enable(eager(folder))
    assert enable(load(folder)).layers[0].path == "fused"


@pytest.mark.parametrize("layout", ["compressed-nvfp4", "compressed-blocks", "compressed-channels"])
def test_compressed_tensors_names_load_unless_transformers_decodes_it_rightly(layout):
    # Its own config class needs the compressed-tensors package.
    model, config = tiny_model("qwen3_moe"), QuantizationConfigMixin("compressed-tensors")
    vars(config).update(LAYOUTS[layout].config)
    model.config.quantization_config = config
    if layout == "compressed-channels":
        assert enable(model).layers[0].path == "fused"
    else:
        with pytest.raises(ValueError, match=r"transformers\.load\(path\)"):
            enable(model)


def test_a_new_model_may_be_built_from_a_narrow_checkpoint_s_config(written):
    config = transformers.AutoConfig.from_pretrained(written("qwen3_moe", "modelopt-nvfp4")[0])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="narrowgauge")
    assert all(each.isfinite().all() for each in logits_and_gradient(model))
