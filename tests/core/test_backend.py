import re
import subprocess
import sys

import pytest
import torch

import narrowgauge as ng
from narrowgauge.core import backend as backends
from support.problems import Problem

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("arch", "name"),
    [(0, "reference"), (75, "reference"), (80, "triton"), (89, "triton"), (90, "hopper"), (100, "triton")],
)
def test_each_architecture_gets_its_fastest_backend(arch, name, monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: arch)
    assert backends.fastest_backend.__wrapped__(torch.device("cuda", 0)).backend == name


def test_forcing_nests_and_ends_even_after_an_error():
    with ng.backend("hopper"):
        with ng.backend("reference"):
            assert backends.choose_backend(CPU) == "reference"
        with pytest.raises(RuntimeError, match="'hopper' back end cannot run here: cpu is not an NVIDIA GPU"):
            ng.quantize(torch.ones(4), "fp8_1x128")
    assert backends.choose_backend(CPU) == "reference"


def test_blocks_of_different_threads_may_close_in_any_order():
    first, second = ng.backend("hopper"), ng.backend("triton")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert backends.forced_backend.value == "triton"
    second.__exit__(None, None, None)
    assert backends.forced_backend.value is None


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(ValueError, match="'reference', 'triton', 'hopper'; got 'cuda'"), ng.backend("cuda"):
        pass


def test_backward_keeps_the_backend_of_its_forward(device, launches):
    def multiply(*args, **options):
        with ng.backend("triton"):
            return ng.grouped_mm(*args, **options)

    Problem.draw([20], 32, 32, device).run(multiply)
    assert launches.count("portable_gemm") == 3


def test_the_package_works_without_triton_or_any_extra():
    script = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, narrowgauge as ng, narrowgauge.cli
print(ng.quantize(torch.full((2, 128), 448.0), "fp8_1x128").scale.sum().item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2.0\n", done.stderr


def test_hopper_takes_the_portable_kernels_if_gluon_lacks_a_name(monkeypatch):
    from narrowgauge.core import backend as backends
    from narrowgauge.runtime.compat import gluon, lookup

    monkeypatch.setattr(backends, "capability", lambda device: 90)
    choose = backends.fastest_backend.__wrapped__
    assert choose(torch.device("cuda", 0)).backend == "hopper"
    monkeypatch.setattr(lookup, "_declared", {})
    monkeypatch.setattr(gluon, "_getters", [lookup.required("triton:_gone", cost="Hopper is slower")])
    with pytest.warns(lookup.MissingNameWarning, match="has no triton._gone, so Hopper is slower"):
        assert choose(torch.device("cuda", 0)).backend == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton"])
def test_the_products_are_in_the_instructions_of_the_card_that_was_asked_for(name, device, monkeypatch):
    from narrowgauge.core import backend as backends
    from narrowgauge.runtime import launch

    monkeypatch.setattr(launch, "_compiled", {})
    with ng.backend(name):
        ng.linear(torch.ones(128, 128, device=device), torch.ones(128, 128, device=device))
    (gemm,) = [kernel for kernel in launch._compiled.values() if kernel.name == "portable_gemm"]
    product = {80: r"\smma\.sync\S*\.f16\.f16", 89: r"\smma\.sync\S*\.e4m3", 90: r"wgmma\S*\.e4m3"}
    assert re.search(product.get(backends.capability(device), "mma"), gemm.asm["ptx"])
