"""examples/finetune.py, on a tiny model."""

import json
import re
import runpy
import types

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import tiny_models
from support.manual import ROOT

for _name in ("trl", "datasets"):
    pytest.importorskip(_name, reason="needs TRL and datasets, which the finetune extra has")

SHIPPED = ROOT / "examples" / "devils_dictionary.jsonl"
LINES = SHIPPED.read_text().splitlines()
RECORDS = [json.loads(line) for line in LINES[:20]]
OPTIONS = ["--lr", "0.01", "--batch-size", "6", "--max-length", "64"]


@pytest.fixture(scope="module")
def script():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "finetune.py")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def finetune(script, model, tmp_path, capsys):
    def run(data, *options):
        """The held-out loss before and after."""
        script.main([model, str(data), "--out", str(tmp_path / "adapter"), *OPTIONS, *options])
        run.said = capsys.readouterr().out
        return [*map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", run.said).groups())]

    return run


def test_the_shipped_data_trains_an_adapter_that_stock_peft_opens(finetune, model, tmp_path):
    stock = finetune(SHIPPED, "--epochs", "0.05", "--stock")
    before, after = finetune(SHIPPED, "--epochs", "0.05", "--frozen", "fp8")
    assert after < before - 0.3
    assert [before, after] == pytest.approx(stock, rel=0.01)
    assert "adapters fused in 1" in finetune.said
    assert "records reach --max-length" in finetune.said
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    learned = [name for name, weight in adapted.named_parameters() if "lora_B" in name and weight.any()]
    assert [sum(part in name for name in learned) for part in ("self_attn", "experts")] == [4, 2]


def test_attention_is_found_under_another_name(script, tmp_path):
    sizes = {"num_hidden_layers": 2, "layers_block_type": ["attention", "moe"]}
    tiny_models.build("nemotron_h", **sizes).save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    (data := tmp_path / "data.jsonl").write_text("\n".join(LINES[:4]))
    script.main([str(tmp_path), str(data), "--out", str(tmp_path / "adapter"), "--frozen", "fp8", *OPTIONS])
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert sum(bool(weight.any()) for name, weight in saved.items() if "lora_B" in name) == 4 + 2


def test_a_grouped_linear_layer_gets_no_adapter(script):
    with torch.device("meta"):
        model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(num_hidden_layers=1))
    names = {name.rpartition(".")[2] for name in script.attention_layers(model)}
    assert names & {"o_a_proj", "o_b_proj"} == {"o_b_proj"}


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("book.txt", lambda prompt, completion: prompt + completion),
        (
            "text.jsonl",
            lambda prompt, completion: json.dumps({"text": completion, "id": len(prompt) % 2 or ""}),
        ),
        (
            "chat.jsonl",
            lambda prompt, completion: json.dumps(
                {"prompt": prompt, "messages": turn("user", prompt) + turn("assistant", completion)}
            ),
        ),
    ],
)
def test_every_kind_of_file_trains(name, write, finetune, tmp_path):
    (tmp_path / name).write_text("\n".join(write(**record) for record in RECORDS))
    before, after = finetune(tmp_path / name, "--frozen", "nvfp4")
    assert after < before - 0.1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
def test_files_as_people_save_them(encoding, end, script, tmp_path):
    records = [{"text": "naïve\u2028line"}, {"text": "日本語"}]
    text = "".join(json.dumps(record, ensure_ascii=False) + end for record in records)
    (file := tmp_path / "data.txt").write_bytes(text.encode(encoding))
    assert script.read_records(file, 100) == records


def test_an_array_is_read_and_a_table_is_refused(script, tmp_path):
    (file := tmp_path / "data.json").write_text(json.dumps(RECORDS, indent=2))
    assert script.read_records(file, 100) == RECORDS
    with pytest.raises(ValueError, match="a table must be saved as JSON Lines"):
        script.read_records(file.rename(tmp_path / "data.CSV"), 100)


def test_a_text_loses_no_word(script, tmp_path):
    (file := tmp_path / "book").write_text(text := "\n".join(each["completion"] for each in RECORDS))
    pieces = [record["text"] for record in script.read_records(file, 100)]
    assert max(map(len, pieces)) <= 100
    assert " ".join(pieces).split() == text.split()


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        (b"", "it has only 1"),
        (LINES[1][:-9].encode(), "line 2 must be one whole JSON object"),
        (b'{"instruction": "a", "output": "b"}', 'line 2 must be an object with "messages"'),
        (b'{"prompt": "a", "completion": null}', 'line 2 must have a string as its "completion"'),
        (b'{"messages": [{"from": "human"}]}', 'line 2 must have a list of objects with "role"'),
        (b'{"text": "a"}', "line 2 must be of the same kind"),
        ('{"text": "café"}'.encode("cp1252"), "must be text in UTF-8"),
    ],
)
def test_bad_data_is_named_before_a_model_is_fetched(second, complaint, script, tmp_path):
    (file := tmp_path / "data.jsonl").write_bytes(LINES[0].encode() + b"\n" + second)
    with pytest.raises(SystemExit, match=complaint):
        script.main([str(tmp_path / "no model"), str(file)])
