import re

import pytest
import torch

import narrowgauge as ng
from narrowgauge.gemm import reference


def test_it_names_versions_backends_and_reasons(command):
    status, output, _ = command("doctor")
    assert status == 0
    assert f"torch {torch.__version__.split('+')[0]}" in output
    assert re.search(r"grouped_mm, linear +reference +cpu is not an NVIDIA GPU", output)
    assert re.search(r"vocab +reference +cpu is not an NVIDIA GPU", output)
    assert re.search(r"check of fp8, forward and backward +passed", output)


@pytest.mark.hopper
def test_it_runs_the_gluon_kernels_on_hopper(command, launches):
    status, output, _ = command("doctor")
    assert status == 0
    assert re.search(r"grouped_mm, linear +hopper +cuda:0 is sm_90", output)
    assert re.search(r"vocab +triton", output)
    assert {"hopper_fp8_cast", "hopper_fp8_gemm", "hopper_bf16_gemm"} <= set(launches)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda *args: args[-1].zero_(), "FAILED: wrong result"),
        (lambda *args: 1 / 0, "FAILED: ZeroDivisionError"),
    ],
)
def test_it_fails_when_a_backend_does(command, monkeypatch, broken, message):
    monkeypatch.setattr(reference, "fp8_weight_grad", broken)
    status, output, _ = command("doctor")
    assert status == 1
    assert message in output


def test_the_version_is_printed(command):
    assert command("--version")[:2] == (0, f"narrowgauge {ng.__version__}\n")
