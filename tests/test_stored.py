"""A small sample of each stored format, named with its version. Add samples, and never replace one."""

import shutil

import pytest
import torch

import narrowgauge as ng
from narrowgauge.train import loop
from narrowgauge.train.metrics import read_metrics
from narrowgauge.train.run import resume_run
from narrowgauge.train.settings import Flags
from support.compare import assert_near, assert_same_cast
from support.results import STORED

X = (torch.arange(6 * 64.0).view(6, 64) % 13 - 6) * torch.arange(1.0, 7)[:, None]
# Each run was stopped after three steps. These are the other three's losses, from the code that saved it.
LATER_LOSSES = {
    "checkpoint-1": [5.481394, 5.466845, 5.458931],
    "checkpoint-2": [5.484886, 5.470874, 5.462581],
}


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8_1x128", {}),
        ("mxfp8", {"swizzle": True}),
        ("nvfp4", {"swizzle": True, "offs": torch.tensor([2, 6], dtype=torch.int32)}),
    ],
)
def test_a_quantized_tensor_opens(format, options):
    stored = ng.Quantized.load(STORED / f"quantized-1-{format}.safetensors")
    assert_same_cast(stored, ng.quantize(X, format, **options))


def test_a_quantized_tensor_with_a_scale_for_each_row_opens():
    stored = ng.Quantized.load(STORED / "quantized-2-nvfp4.safetensors")
    assert_same_cast(stored, ng.quantize(X, "nvfp4", per_row=True))


def test_muons_state_opens():
    matrix, vector = torch.nn.Parameter(X.clone()), torch.nn.Parameter(X[0].clone())
    optimizer = ng.optim.Muon([{"params": [matrix]}, {"params": [vector], "algorithm": "adamw"}])
    optimizer.load_state_dict(torch.load(STORED / "muon-1.pt"))
    assert (optimizer.param_groups[0]["split"], optimizer.param_groups[0]["lr"]) == (2, 0.5)
    assert_near(optimizer.state[matrix]["momentum_buffer"], 0.05 * X, 1e-6)
    assert_near(optimizer.state[vector]["exp_avg"], 0.1 * X[0], 1e-6)


@pytest.mark.parametrize("name", LATER_LOSSES)
def test_a_run_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "plot_runs", lambda folders, file: None)
    run, text = shutil.copytree(STORED / name, tmp_path / "run"), tmp_path / "text.txt"
    text.write_text("narrow gauge " * 100)
    earlier = read_metrics(run / "metrics.json").loss
    assert resume_run([text], Flags(), run, "cpu") == 0
    assert read_metrics(run / "metrics.json").loss == pytest.approx(earlier + LATER_LOSSES[name], abs=1e-4)
