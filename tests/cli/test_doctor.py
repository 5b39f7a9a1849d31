import importlib
import re
from unittest import mock

import pytest
import torch

import narrowgauge as ng
from narrowgauge.comm.symmetric import memory, topology
from narrowgauge.core import backend
from narrowgauge.runtime.compat import lookup
from support.problems import break_fp8_wgrad

doctor = importlib.import_module("narrowgauge.cli.doctor")


def test_it_names_versions_backends_and_reasons(command):
    status, output, _ = command("doctor")
    assert status == 0
    assert f"torch {torch.__version__.split('+')[0]}" in output
    assert re.search(r"grouped_mm, linear +reference +cpu is not an NVIDIA GPU", output)
    assert re.search(r"vocab +reference +cpu is not an NVIDIA GPU", output)
    assert re.search(r"check of fp8, forward and backward +passed", output)
    assert "outside the tested range" not in output
    assert (
        "would get symmetric memory" if torch.cuda.is_available() else "because there is no GPU"
    ) in output


def test_it_names_versions_that_are_not_tested_and_names_that_are_missing(command, monkeypatch):
    found = {"torch": "9.0.1+cu150", "triton": "3.6.0", "transformers": "4.57.0"}
    monkeypatch.setattr(doctor, "versions", lambda: found)
    monkeypatch.setitem(lookup._declared, ("torch._C:_gone",), "steps are slower")
    status, output, _ = command("doctor")
    assert status == 0
    assert re.findall(r"(.*) is outside the tested range, \d", output) == [
        "torch 9.0.1+cu150",
        "transformers 4.57.0",
    ]
    assert "the installed torch has no torch._C._gone, so steps are slower" in output


@pytest.mark.parametrize(
    ("linked", "problem", "verdict"),
    [
        ([0, 1], None, "would get symmetric memory."),
        ([0], None, "would not get symmetric memory, because the GPUs are not all joined by NVLink."),
        ([0, 1], MemoryError("no fabric"), "would not get symmetric memory, because on cuda:0, no fabric."),
    ],
)
def test_it_says_why_a_group_would_not_get_symmetric_memory(linked, problem, verdict, monkeypatch):
    def place(gpu):
        return {"machine": "a", "type": "cuda", "uuid": gpu.index, "index": gpu.index, "linked": linked}

    monkeypatch.setattr(doctor, "fastest_backend", lambda _: backend.Choice("hopper", ""))
    monkeypatch.setattr(topology, "locate_rank", place)
    monkeypatch.setattr(memory, "allocate", mock.Mock(side_effect=problem))
    assert doctor._describe_group(2) == f"2 ranks, one on each GPU, {verdict}"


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
        (lambda out: out.zero_(), "FAILED: wrong result"),
        (lambda out: 1 / 0, "FAILED: ZeroDivisionError"),
    ],
)
def test_it_fails_when_a_backend_does(command, monkeypatch, broken, message):
    break_fp8_wgrad(monkeypatch, broken)
    status, output, _ = command("doctor")
    assert status == 1
    assert message in output


def test_the_version_is_printed(command):
    assert command("--version")[:2] == (0, f"narrowgauge {ng.__version__}\n")
