"""`grouped_mm` and `linear` on `Quantized` weights, against float64 on the decoded ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import narrowgauge as ng
from support.adapted import STORED
from support.compare import assert_all_near, assert_all_same
from support.ops import opcheck_calls
from support.problems import ends_of, gaussian
from support.replaying import always_replaying


def run(multiply, x, w, bias, **options):
    x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
    out = multiply(x, w, bias=bias, **options)
    return out.detach(), *torch.autograd.grad(out, (x, bias), gaussian(*out.shape, device=x.device).to(out))


def check(sizes, inputs, outputs, format, dim, device, tolerance, **options):
    x = gaussian(sum(sizes) + 3, inputs, device=device)
    q = ng.quantize(gaussian(len(sizes), inputs, outputs, device=device, seed=1), format, dim=dim)
    bias = gaussian(len(sizes), outputs, device=device, seed=2)

    def loop(x, w, bias):
        *rows, tail = x.split([*sizes, 3])
        return torch.cat([*(own @ w[g] + bias[g] for g, own in enumerate(rows)), tail @ w[0] * 0])

    got = run(ng.grouped_mm, x, q, bias, offs=ends_of(sizes, device), **options)
    assert_all_near(got, run(loop, x.double(), q.dequantize(torch.float64), bias.double()), tolerance)


@pytest.mark.replayed
@pytest.mark.parametrize(("format", "dim"), [*((format, -2) for format in STORED), ("nvfp4", -1)])
def test_ragged_groups(format, dim, backend, device, launches):
    check([130, 0, 7], 160, 288, format, dim, device, 0.05)
    assert backend != "hopper" or "hopper_fp8_gemm" in launches


@pytest.mark.parametrize("format", STORED[1:])
def test_exact_rounds_only_the_results(format, backend, device):
    check([40, 0, 7], 160, 96, format, -2, device, 0.003, exact=True)


@given(
    st.lists(st.integers(0, 140), min_size=1, max_size=3),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from(STORED),
    st.sampled_from([-1, -2]),
    st.sampled_from([("fp8", 0.06), ("mxfp8", 0.06), ("bf16", 0.004), ("nvfp4", 0.15)]),
)
def test_any_shape_format_and_recipe(sizes, blocks, format, dim, recipe):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    check(sizes, 32 * blocks[0], 32 * blocks[1], format, dim, device, recipe[1], recipe=recipe[0])


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_linear_compiles_and_keeps_only_the_weights_own_bytes(format, device):
    x, bias = gaussian(2, 9, 256, device=device), gaussian(70, device=device, seed=2)
    q = ng.quantize(gaussian(70, 256, device=device, seed=1), format)
    got, decoded = run(ng.linear, x, q, bias), q.dequantize(torch.float64)
    assert_all_near(got, run(torch.nn.functional.linear, x.double(), decoded, bias.double()), 0.05)
    torch.compiler.reset()
    assert_all_same(run(torch.compile(ng.linear, fullgraph=True), x, q, bias), got)
    assert opcheck_calls(lambda: run(ng.linear, x, q, bias)) == ["grouped_mm", "grouped_mm_backward"]

    saved, own = [], {t.data_ptr() for t in (q.data, q.scale, q.decode_scale) if t is not None}
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ng.linear(x.requires_grad_(), q)
    assert [t.dtype for t in saved if t.data_ptr() not in own] == [torch.int32]


def test_both_passes_replay_when_a_float32_gradient_meets_a_decoded_weight(device):
    x, bias = gaussian(9, 64, device=device, dtype=torch.float32), gaussian(32, device=device, seed=2)
    q = ng.quantize(gaussian(32, 64, device=device, seed=1), "nvfp4")
    with ng.backend("triton"), always_replaying(device) as replayed:
        run(ng.linear, x, q, bias, exact=True)
    assert [each.kernel for each in replayed].count("portable_gemm") == 2


def test_warm_up_takes_a_frozen_weight(backend, device, launches):
    ng.warm_up(ng.quantize(gaussian(2, 64, 32, device=device), "mxfp4").mT)
    assert launches.count("convert_frozen_tiles") == (0 if backend == "reference" else 2)


def test_bad_frozen_weights_are_named(device):
    x, offs = gaussian(4, 64, device=device), ends_of([1, 3], device)
    q = ng.quantize(gaussian(2, 32, 64, device=device), "fp8_128x128")
    with pytest.raises(ValueError, match=r"w must have shape \(G, K=64, N\); got \(2, 32, 64\)"):
        ng.grouped_mm(x, q, offs)
    with pytest.raises(
        ValueError, match=r"weight must have 2 dimensions and no groups; got shape \(2, 32, 64"
    ):
        ng.linear(x, q)
    with pytest.raises(ValueError, match=r"no groups; got shape .* with offs"):
        ng.linear(x, ng.quantize(x, "mxfp8", offs=offs))
    q.scale.requires_grad_()
    with pytest.raises(ValueError, match=r"w is a Quantized, which is frozen.*train adapters with lora="):
        ng.grouped_mm(x, q.mT, offs)
