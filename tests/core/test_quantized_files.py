import concurrent.futures
import json
import re

import pytest
import torch
from safetensors.torch import save_file

import narrowgauge as ng
from narrowgauge.core import quantized_files, tensor_files
from narrowgauge.core.formats import FORMATS
from support.compare import assert_same_bits, assert_same_cast
from support.problems import ends_of, gaussian

X = gaussian(160, 288, device="cpu")
WEIGHT = ng.quantize(X, "fp8_128x128")
NAME = "model.layers.0.mlp.experts.0.up_proj.weight"


@pytest.fixture
def saved(tmp_path):
    ng.quantize(X, "nvfp4").save(tmp_path / "q.safetensors")
    return tmp_path / "q.safetensors"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("kind", ["rows", "columns", "groups", "stack", "empty"])
def test_what_is_saved_loads_whole(format, swizzle, kind, device, tmp_path):
    x = {"stack": X.view(5, 32, 288), "empty": X[:0]}.get(kind, X).to(device)
    offs = ends_of([70, 0, 80], device) if kind == "groups" else None
    with ng.backend("reference"):
        q = ng.quantize(x, format, dim=-1 if kind == "rows" else -2, offs=offs, swizzle=swizzle)
    q.save(tmp_path / "q")
    loaded = ng.Quantized.load(str(tmp_path / "q"), device=device)
    assert_same_cast(loaded, q)
    assert loaded.device == device
    if x.numel() and kind != "stack":
        assert (loaded.data.stride(), loaded.scale.stride()) == (q.data.stride(), q.scale.stride())


def test_a_loaded_tensor_outlives_its_file(saved):
    q = ng.Quantized.load(saved)
    saved.write_bytes(b"")
    assert_same_cast(q, ng.quantize(X, "nvfp4"))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"q\.safetensors' is cut short, damaged or not"):
        ng.Quantized.load(saved)


@pytest.mark.parametrize(
    "alter", [lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b.replace(b": -1", b": -2")]
)
def test_an_altered_file_is_refused(saved, alter):
    saved.write_bytes(alter(saved.read_bytes()))
    with pytest.raises(ValueError, match="does not match its checksum"):
        ng.Quantized.load(saved)


def test_our_own_file_takes_no_name(saved):
    with pytest.raises(ValueError, match="holds one Quantized, so name must be None"):
        ng.Quantized.load(saved, NAME)


def test_writers_of_one_path_take_turns(saved):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(WEIGHT.save, [saved] * 30))
    assert_same_cast(ng.Quantized.load(saved), WEIGHT)
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("kind", ["ours", "pair", "folder"])
def test_a_file_that_is_replaced_during_a_load_gives_the_old_value(kind, tmp_path, monkeypatch):
    path, new, safe_open = tmp_path / "model.safetensors", tmp_path / "new", tensor_files.safe_open
    for file, q in ((path, WEIGHT), (new, ng.quantize(3 * X.flip(0), "fp8_128x128"))):
        q.save(file) if kind == "ours" else save_file({"weight": q.data, "weight_scale_inv": q.scale}, file)

    def replace_then_open(*arguments, **options):
        if new.exists():
            new.replace(path)
        return safe_open(*arguments, **options)

    monkeypatch.setattr(tensor_files, "safe_open", replace_then_open)
    assert_same_cast(ng.Quantized.load(tmp_path if kind == "folder" else path), WEIGHT)
    assert not new.exists()


def test_a_newer_version_is_named(saved, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(quantized_files, "VERSIONS", ("3",))
        WEIGHT.save(saved)
    with pytest.raises(ValueError, match="has format version '3'; this narrowgauge reads 1 and 2"):
        ng.Quantized.load(saved)


def test_a_failed_save_names_its_file_and_keeps_the_old_one(saved, monkeypatch):
    def fail(tensors, path, header):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(quantized_files, "save_file", fail)
    with pytest.raises(OSError, match=re.escape(f"No space left on device: '{saved}'")):
        WEIGHT.save(saved)
    assert ng.Quantized.load(saved).format == "nvfp4"
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("place", ["absent.safetensors", "."])
def test_a_missing_file_is_named(place, tmp_path):
    with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path))):
        ng.Quantized.load(tmp_path / place)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deepseek_pair_loads_as_one_and_its_scale_multiplies(dtype, tmp_path):
    scale = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=dtype)
    save_file({"weight": WEIGHT.data, "weight_scale_inv": scale}, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        values = ng.Quantized.load(path).dequantize()
        assert_same_bits(values[128:, 256:], WEIGHT.data[128:, 256:].float() * 6)


def test_a_pair_may_lie_in_two_shards(tmp_path):
    shards = {NAME: "a.safetensors", NAME + "_scale_inv": "b.safetensors"}
    for (name, file), tensor in zip(shards.items(), (WEIGHT.data, WEIGHT.scale), strict=True):
        save_file({name: tensor}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}), encoding="utf-8-sig")
    for path in (tmp_path, tmp_path / "a.safetensors", index):
        assert_same_cast(ng.Quantized.load(path, NAME), WEIGHT)
    with pytest.raises(ValueError, match=f"no tensor 'weight'; it has 1 FP8 weights, such as '{NAME}'"):
        ng.Quantized.load(tmp_path)
    save_file({NAME: WEIGHT.data}, tmp_path / "tuned.safetensors")
    with pytest.raises(ValueError, match=f"tuned.safetensors' has no tensor '{NAME}_scale_inv'"):
        ng.Quantized.load(tmp_path / "tuned.safetensors", NAME)
    (tmp_path / "config.json").write_text('{"quantization_config": {"weight_block_size": [96, 96]}}')
    with pytest.raises(ValueError, match=r"must be \[128, 128\]; got \[96, 96\]"):
        ng.Quantized.load(tmp_path, NAME)
    index.write_text('{"weight_map": ')
    with pytest.raises(ValueError, match="not an index of shards"):
        ng.Quantized.load(tmp_path, NAME)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": WEIGHT.data}, "no tensor 'weight_scale_inv'; no name ends in _scale_inv"),
        ({"weight": X}, "must be torch.float8_e4m3fn; got torch.bfloat16"),
        ({"weight": WEIGHT.data, "weight_scale_inv": WEIGHT.scale.byte()}, "floating-point; got torch.uint8"),
        (
            {"weight": WEIGHT.data, "weight_scale_inv": torch.ones(3, 5)},
            r"not in 128x128 blocks.*got \(3, 5\)",
        ),
    ],
)
def test_what_is_not_a_pair_is_refused(tensors, message, tmp_path):
    save_file(tensors, tmp_path / "w")
    with pytest.raises(ValueError, match=message):
        ng.Quantized.load(tmp_path / "w")
