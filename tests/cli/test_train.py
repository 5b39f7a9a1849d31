import dataclasses
import json
import os
import sys
from pathlib import Path

import pytest

from narrowgauge.train.presets import PRESETS

TEXT = "Größe, 幅 and gauge\nare all text.\n" * 40


@pytest.fixture
def train(command, monkeypatch):
    """Runs the command on the CPU, in a folder that holds text.txt. Returns (status, stdout, stderr)."""
    monkeypatch.setitem(
        PRESETS, "tiny", dataclasses.replace(PRESETS["tiny"], layers=1, validation_sequences=8)
    )
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    return lambda *arguments: command("train", "--device", "cpu", *arguments)


def assert_refused(result, message):
    status, _, error = result
    assert status == 1
    assert len(error.splitlines()) == 1
    assert message in error


def test_it_learns_the_standard_library(train):
    status, output, _ = train("--steps", "30")
    assert status == 0
    assert "tokens/s  reference" in output
    assert "\x1b" not in output
    assert sorted(os.listdir("runs/001")) == ["checkpoint.safetensors", "loss.png", "metrics.json"]
    metrics = json.loads(Path("runs/001/metrics.json").read_text())
    assert (metrics["version"], metrics["settings"]["recipe"], len(metrics["loss"])) == (1, "fp8", 30)
    assert metrics["validation_loss"][-1][1] < 0.7 * metrics["loss"][0]


def test_runs_are_numbered_and_resume_takes_the_latest(train):
    Path("runs/999").mkdir(parents=True)
    for steps in "12":
        assert train("text.txt", "--steps", steps)[0] == 0
    status, output, _ = train("--resume")
    assert status == 0
    assert "runs/1001 has already taken its 2 steps" in output


def test_a_run_is_replaced_only_when_asked(train):
    arguments = ("text.txt", "--steps", "1", "--out", "run")
    train(*arguments)
    Path("run/notes.txt").write_text("mine")
    for name in ("checkpoint-shards-7", "checkpoint-shards-7.mine"):
        Path("run", name).mkdir()
    before = Path("run/checkpoint.safetensors").read_bytes()
    assert_refused(train(*arguments), "already holds a run")
    assert_refused(train("missing.txt", "--out", "run", "--overwrite"), "cannot read missing.txt")
    assert Path("run/checkpoint.safetensors").read_bytes() == before
    assert train(*arguments, "--overwrite", "--seed", "1")[0] == 0
    assert Path("run/checkpoint.safetensors").read_bytes() != before
    assert Path("run/notes.txt").read_text() == "mine"
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-shards-7.mine"]


def test_resume_refuses_other_flags_other_text_and_damage(train):
    train("text.txt", "--steps", "1")
    assert_refused(train("--resume", "--recipe", "bf16"), "started with --recipe fp8")
    assert_refused(train("--resume", "--steps", "5"), "started with --steps 1")
    assert_refused(train("--resume", "--freeze-experts"), "started without --freeze-experts")
    Path("text.txt").rename("moved.txt")
    assert_refused(train("--resume"), "cannot read")
    Path("text.txt").write_text(TEXT.replace("all", "any"), encoding="utf-8")
    assert_refused(train("--resume"), "the text differs")
    assert train("moved.txt", "--resume", "--recipe", "fp8", "--seed", "0")[0] == 0

    checkpoint = Path("runs/001/checkpoint.safetensors")
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.write_bytes(content)
    assert_refused(train("moved.txt", "--resume"), "does not match its checksum")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing\n.txt"], r"cannot read missing\n.txt: No such file"),
        (["text.txt", "empty.txt"], "empty.txt is empty"),
        (["short.txt"], "short.txt is too short: this preset needs 650 bytes; got 5"),
        (["."], ". is a directory"),
        (["text.txt", "--out", "short.txt"], "short.txt: it is not a directory"),
        (["--preset", "huge"], "tiny, small, large; got 'huge'"),
        (["--recipe", "fp4"], "got 'fp4'"),
        (["--experts", "eager", "--recipe", "fp8"], "needs --experts narrowgauge"),
        (["--steps", "0"], "at least 1; got 0"),
        (["--seed", "-1"], "got -1"),
        (["--device", "tpu"], "cpu, cuda or cuda:N; got 'tpu'"),
        (["--device", "cuda:99"], "cuda:99 is not a GPU"),
        (["--expert-parallel", "2"], "--expert-parallel 2 needs several ranks; start them with: torchrun"),
        (["--expert-parallel", "0"], "at least 1; got 0"),
        (["--fsdp-wire", "fp8"], "--fsdp-wire fp8 needs several ranks"),
        (["--fsdp-wire", "fp4"], "got 'fp4'"),
        (["--resume"], "no numbered run under runs/"),
        (["--resume", "--out", "nowhere"], "no checkpoint to resume in nowhere"),
        (["--resume", "--overwrite"], "give only one"),
        (["--overwrite"], "needs --out"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, train):
    Path("empty.txt").touch()
    Path("short.txt").write_text("short")
    assert_refused(train(*arguments), message)
    assert sorted(os.listdir()) == ["empty.txt", "short.txt", "text.txt"]


def test_any_encoding_and_line_ending_is_read_unchanged(train):
    contents = {
        "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
        "old-mac.txt": TEXT.replace("\n", "\r").encode("shift-jis", "replace"),
        "binary": bytes(range(256)),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    status, output, _ = train(*contents, "--steps", "1")
    assert status == 0
    assert f"{sum(map(len, contents.values())):,} bytes" in output


def test_names_are_shown_as_they_are_on_a_terminal(train, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    name = os.fsdecode(b"[bold]:smile:$\\x$\x1b[2J\xff")
    Path("text.txt").rename(name)
    status, output, _ = train(name, "--steps", "1", "--out", f"{name}.run")
    assert status == 0
    assert r"[bold]:smile:$\x$\x1b[2J\udcff" in output
    assert "━" in output
    assert train("--resume", "--out", f"{name}.run")[0] == 0


def test_a_missing_extra_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(train(), "pip install 'transformers>=5.17'")
