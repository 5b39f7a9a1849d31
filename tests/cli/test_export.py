import re
from pathlib import Path

import peft
import pytest

from support import tiny_models
from support.checkpoints import read_tensors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("model"))


def test_it_merges_calibrates_and_prints_the_errors(command, model):
    peft.get_peft_model(tiny_models.build(), tiny_models.lora(init_lora_weights=False)).save_pretrained(
        "lora"
    )
    Path("text.txt").write_text("Zwölf Boxkämpfer\r\n" * 40, encoding="utf-8-sig")
    options = ["--format", "nvfp4", "--layout", "modelopt"]
    status, output, error = command(
        "export", model, "out", *options, "--adapter", "lora", "--calibration", "text.txt"
    )
    assert status == 0, error
    assert re.fullmatch(
        r"wrote out.*\n +mlp.experts.gate_up_proj +9\.\d\d%\n +mlp.experts.down_proj +9\.\d\d%\n", output
    )
    assert command("export", model, "plain", *options)[0] == 0
    merged, plain, name = (
        read_tensors(Path("out")),
        read_tensors(Path("plain")),
        "model.layers.0.mlp.experts.0.up_proj",
    )
    assert (merged[f"{name}.weight"] != plain[f"{name}.weight"]).any()
    assert (f"{name}.input_scale" in merged, f"{name}.input_scale" in plain) == (True, False)
    assert Path("out/tokenizer.json").exists()
    assert "already holds a model" in command("export", model, "out")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "gate_up_proj has 32 by 64"),
        ("--format int4", "--format must be one of"),
        ("--calibration wide.txt", "need --format nvfp4"),
        ("--format nvfp4 --calibration wide.txt", "must be text in UTF-8"),
        ("--format nvfp4 --calibration empty.txt", "has no text"),
        ("--format nvfp4 --calibration absent.txt", "No such file"),
        ("--adapter absent", "must be a folder with an adapter_config.json"),
    ],
)
def test_bad_input_gets_one_line(command, model, words, message):
    Path("wide.txt").write_text("text", encoding="utf-16")
    Path("empty.txt").touch()
    status, _, error = command("export", model, "out", *words.split())
    assert (status, Path("out").exists()) == (1, False)
    assert message in error.splitlines()[-1]
