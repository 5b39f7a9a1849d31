"""`recipe="auto"`: its rule, and the kernel for few rows that it chooses."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.gemm.choice import resolve_recipe
from narrowgauge.quant.frozen import freeze
from narrowgauge.quant.recipe import FEW_ROWS
from support.adapted import STORED, Adapted
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.layers import TOLERANCE
from support.problems import ends_of, gaussian

pytestmark = pytest.mark.any_kernel


@pytest.mark.parametrize(
    ("rows", "side", "format", "exact", "want"),
    [
        (32, 512, None, False, FEW_ROWS),
        (33, 512, None, False, "bf16"),
        (2047, 512, None, False, "bf16"),
        (2048, 512, None, False, "fp8"),
        (2048, 480, None, False, "bf16"),
        (None, 512, None, False, "fp8"),
        (32, 480, "mxfp4", True, FEW_ROWS),
        (33, 480, "mxfp4", False, "fp8"),
        (33, 480, "mxfp4", True, "bf16"),
    ],
)
def test_the_rule(rows, side, format, exact, want):
    weight = torch.empty(4, 1024, side, device="meta")
    weight = weight if format is None else freeze("w", ng.quantize(weight, format))
    assert resolve_recipe("auto", exact, [weight], rows, "reference") == want


@pytest.mark.replayed
@pytest.mark.parametrize("format", [None, torch.float32, *STORED, "mxfp8_e5m2"], ids=str)
def test_only_the_result_is_rounded(format, backend, device, launches):
    """One group has more rows than a step takes, and the tail is not finite."""
    sizes, dtype = [1, 0, 35, 0, 0, 3], format if isinstance(format, torch.dtype) else torch.bfloat16
    x, bias = gaussian(42, 288, device=device).to(dtype), gaussian(6, 136, device=device, seed=2)
    w = gaussian(6, 136, 288, device=device, seed=1).to(dtype)
    w = ng.quantize(w, format) if format in (*STORED, "mxfp8_e5m2") else w
    x[39:] = torch.nan
    launches.clear()
    with torch.autocast(device.type, torch.bfloat16):
        out = ng.grouped_mm(
            x, w.mT, ends_of(sizes, device), bias=bias, recipe="auto", out_dtype=torch.float32
        )
    assert set(launches) == (set() if backend == "reference" else {"plan_row_blocks", "few_rows_gemm"})
    values = w.double() if torch.is_tensor(w) else w.dequantize(torch.float64)
    want = [rows.double() @ values[g].T + bias[g] for g, rows in enumerate(x[:39].split(sizes))]
    # The reference decodes to bfloat16, scales and all.
    assert_near(out[:39], torch.cat(want), 3e-3 if backend == "reference" else 1e-5)
    assert not out[39:].any()


@pytest.mark.parametrize("format", [None, "fp8_128x128", "nvfp4"])
def test_weights_that_are_stored_the_other_way_round(format, backend, device):
    x, w = gaussian(5, 160, device=device), gaussian(2, 160, 96, device=device, seed=1)
    w = w if format is None else ng.quantize(w, format)
    offs = ends_of([2, 3], device)
    assert_near(*(ng.grouped_mm(x, w, offs, recipe=recipe) for recipe in ("auto", "bf16")), 0.004)


@pytest.mark.replayed
@pytest.mark.parametrize(
    ("name", "format"), [("biased", None), ("gemma", "fp8_128x128"), ("nemotron", "mxfp4")]
)
def test_a_layer_with_adapters_and_its_gradients(name, format, backend, device, launches):
    tuned = Adapted.draw(name, 20, 160, 96, 6, 2, device, rank=20)
    assert_all_near(tuned.run(name, format, recipe="auto"), tuned.exact(name, format), TOLERANCE["bf16"])
    assert backend == "reference" or "few_rows_gemm" in launches


def test_a_token_does_not_depend_on_the_others(backend, device):
    tuned = Adapted.draw("gemma", 12, 64, 32, 3, 2, device)
    want = tuned.run("gemma", "nvfp4", recipe="auto")[0]
    tuned.layer.x[7, 3], want[7] = torch.nan, torch.nan
    assert_same_bits(tuned.run("gemma", "nvfp4", recipe="auto")[0], want)


def test_the_compiler_follows_the_rule_as_the_tokens_change(device):
    torch.compiler.reset()
    compiled = torch.compile(ng.moe.experts, fullgraph=True, backend="aot_eager")
    for tokens in (40, 30, 3):
        tuned = Adapted.draw("gemma", tokens, 64, 32, 3, 2, device)
        assert_all_same(*(tuned.run("gemma", "mxfp4", f, recipe="auto") for f in (compiled, ng.moe.experts)))
