import contextlib
import dataclasses
import functools
import json
import signal

import matplotlib
import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

from narrowgauge.core.errors import UserError
from narrowgauge.train import checkpoint, loop
from narrowgauge.train.folder import locked
from narrowgauge.train.plot import plot_runs
from narrowgauge.train.presets import PRESETS
from narrowgauge.train.run import resume_run, start_run
from narrowgauge.train.settings import Flags
from narrowgauge.train.trainer import Trainer


def start(file, out, device="cpu", **flags):
    return start_run([file], Flags(**{"preset": "micro2", **flags}), out, device, overwrite=False)


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def read_state(folder):
    tensors = load_file(folder / "checkpoint.safetensors")
    # The metrics hold timings.
    del tensors["metrics"]
    return tensors


@pytest.fixture
def before_step(monkeypatch):
    """Maps a step, counted from 0, to a function that is called once with the trainer."""
    actions, original = {}, Trainer.step

    def step(trainer, number, batch):
        if number in actions:
            actions.pop(number)(trainer)
        return original(trainer, number, batch)

    monkeypatch.setattr(Trainer, "step", step)
    return actions


@pytest.mark.parametrize(
    ("device", "flags", "stop"),
    [
        ("cpu", {}, signal.SIGINT),
        ("cpu", {"recipe": "bf16", "freeze_experts": True, "seed": 3}, signal.SIGTERM),
        ("cpu", {"recipe": "bf16", "optimizer": "muon"}, signal.SIGINT),
        pytest.param("cuda", {"preset": "one layer"}, signal.SIGINT, marks=pytest.mark.gpu),
        pytest.param(
            "cuda", {"preset": "one layer", "optimizer": "muon"}, signal.SIGINT, marks=pytest.mark.gpu
        ),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bits(
    device, flags, stop, text_file, tmp_path, before_step, monkeypatch
):
    # Quick to save, with sequences long enough for attention's backward to vary if it is allowed to.
    one_layer = dataclasses.replace(PRESETS["small"], layers=1, batch_size=16, sequence_length=512)
    monkeypatch.setitem(PRESETS, "one layer", one_layer)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert start(text_file, whole, device, steps=12, **flags) == 0
    before_step[4] = lambda trainer: signal.raise_signal(stop)
    assert start(text_file, parts, device, steps=12, **flags) == 128 + stop
    assert len(read_metrics(parts)["loss"]) == 5
    assert resume_run([], Flags(), parts, None) == 0

    for series in ("loss", "gradient_norm", "validation_loss"):
        assert read_metrics(parts)[series] == read_metrics(whole)[series]
    expected, actual = read_state(whole), read_state(parts)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


@pytest.mark.hopper
@pytest.mark.parametrize(("recipe", "kernel"), [("fp8", "hopper_fp8_gemm"), ("bf16", "hopper_bf16_gemm")])
def test_training_runs_the_gluon_kernels(recipe, kernel, text_file, tmp_path, launches):
    start(text_file, tmp_path / "run", "cuda", preset="tiny", recipe=recipe, steps=2)
    # 2 steps of 2 layers of 2 projections, each with an output and two gradients.
    assert launches.count(kernel) >= 2 * 2 * 2 * 3
    assert read_metrics(tmp_path / "run")["backend"] == "hopper"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_experts_follows_the_same_loss(device, text_file, tmp_path):
    losses = []
    for index, flags in enumerate([{"experts": "eager"}, {"experts": "grouped_mm"}, {"recipe": "bf16"}, {}]):
        start(text_file, tmp_path / str(index), device, preset="tiny", steps=4, **flags)
        losses.append(read_metrics(tmp_path / str(index))["loss"])
    assert losses[0][-1] < losses[0][0] - 0.5
    for other in losses[1:]:
        assert other == pytest.approx(losses[0], rel=0.02)


def test_divergence_keeps_the_last_periodic_checkpoint(text_file, tmp_path, before_step, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_PER_CHECKPOINT", 0)
    monkeypatch.setattr(loop, "STEPS_PER_READING", 2)
    before_step[3] = lambda trainer: trainer.state()["model/lm_head.weight"].fill_(torch.nan)
    with pytest.raises(UserError, match="the loss is nan at step 4"):
        start(text_file, tmp_path / "run", steps=6)
    assert checkpoint.load_metrics(tmp_path / "run/checkpoint.safetensors").steps_taken == 2
    assert all(tensor.isfinite().all() for tensor in read_state(tmp_path / "run").values())


def test_a_bad_gradient_in_the_last_step_is_not_saved(text_file, tmp_path, before_step):
    before_step[1] = lambda trainer: trainer._model.lm_head.weight.register_hook(
        lambda grad: grad * torch.nan
    )
    with pytest.raises(UserError, match="the gradient norm is nan at step 2"):
        start(text_file, tmp_path / "run", steps=2)
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_running_out_of_memory_is_explained_and_restores_torch(text_file, tmp_path, before_step):
    def exhaust(trainer):
        raise torch.OutOfMemoryError

    before_step[0], handler = exhaust, signal.getsignal(signal.SIGINT)
    with pytest.raises(UserError, match="smaller --preset"):
        start(text_file, tmp_path / "run")
    assert not torch.are_deterministic_algorithms_enabled()
    assert signal.getsignal(signal.SIGINT) is handler


def test_under_nohup_a_hang_up_stays_ignored(text_file, tmp_path, before_step):
    before_step[0] = lambda trainer: signal.raise_signal(signal.SIGHUP)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert start(text_file, tmp_path / "run", preset="micro", steps=2) == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_two_runs_cannot_share_a_folder(text_file, tmp_path):
    with locked(tmp_path / "run"), pytest.raises(UserError, match="another run is writing"):
        start(text_file, tmp_path / "run")


def test_runs_are_plotted_together_with_their_gap(text_file, tmp_path):
    folders = [tmp_path / "first", tmp_path / r"$\second$"]
    start(text_file, folders[0], steps=1)
    metrics = read_metrics(folders[0])
    metrics["validation_loss"][0][1] *= 1.05
    folders[1].mkdir()
    (folders[1] / "metrics.json").write_text(json.dumps(metrics))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_runs(folders, tmp_path / "both.svg")
    assert "second$': +5.00%" in (tmp_path / "both.svg").read_text()


@pytest.mark.parametrize("experts", ["narrowgauge", "grouped_mm"])
def test_a_compiled_run_is_one_graph_and_learns_as_an_eager_one(experts, text_file, tmp_path, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    forward = torch.autocast("cpu", torch.bfloat16)(Trainer._forward)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(Trainer, "_forward", forward)
    for name, compile in (("eager", False), ("compiled", True)):
        start(text_file, tmp_path / name, preset="micro", steps=3, experts=experts, compile=compile)
    assert counter.frame_count == 1
    assert read_metrics(tmp_path / "compiled")["loss"] == pytest.approx(
        read_metrics(tmp_path / "eager")["loss"], rel=1e-3
    )
