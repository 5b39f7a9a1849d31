"""The conversions that GPUs without FP8 instructions do in software."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.core import elements
from support.compare import assert_near, assert_same_bits, assert_same_cast
from support.problems import Problem, ends_of


@pytest.fixture(autouse=True)
def without_fp8(monkeypatch):
    monkeypatch.setattr(elements, "capability", lambda device: 80)


def test_encoding_matches_the_reference_on_every_bfloat16_and_its_float32_neighbours(device):
    bits = torch.arange(2**16, device=device) << 16
    values = torch.cat([bits - 1, bits, bits + 1]).int().view(torch.float32)
    values = values[values.abs().le(448) & values.abs().ge(2**-12) | (values == 0)]
    # 448 in every block makes the scale 1, so that the values meet the conversion unchanged.
    x = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    x = torch.cat([x, torch.full_like(x[:, :1], 448)], 1)
    x[0, 0], x[1, 0] = torch.nan, -torch.inf
    with ng.backend("triton"):
        got = ng.quantize(x, "fp8_1x128")
    assert torch.equal(
        got.data.view(torch.uint8).cpu(), ng.quantize(x.cpu(), "fp8_1x128").data.view(torch.uint8)
    )


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "nvfp4"])
def test_microscaled_casts_and_products_match_the_reference(format, device):
    every = torch.arange(2**16).short().view(torch.bfloat16)
    # Strided, so that a block holds many binades and its small values become subnormal.
    x = torch.cat([every.view(-1, 32, 128).mT.reshape(512, 128), every.view(512, 128)])
    ones = ng.quantize(torch.eye(128, device=device)[None], "mxfp8", dim=-2)
    with ng.backend("triton"):
        got = ng.quantize(x.to(device), format)
        product = ng.scaled_grouped_mm(got, ones, ends_of([1024], device))
    assert_same_cast(got, ng.quantize(x, format))
    with ng.backend("reference"):
        assert_same_bits(product + 0, ng.scaled_grouped_mm(got, ones, ends_of([1024], device)) + 0)


def test_decoding_is_exact_for_all_256_codes(device):
    codes = torch.arange(256, device=device).byte().view(torch.float8_e4m3fn)[:, None]
    qx = ng.Quantized(data=codes, scale=torch.ones(256, 1, device=device), format="fp8_1x128")
    qw = ng.quantize(torch.full((1, 1, 1), 448.0, device=device), "fp8_128x128", dim=-2)
    with ng.backend("triton"):
        got = ng.scaled_grouped_mm(qx, qw, ends_of([256], device), out_dtype=torch.float32)
    assert_same_bits(got, codes.float() * 448 + 0)


def test_training_matches_the_reference(device):
    problem = Problem.draw([130, 0, 40], 144, 80, device, tail=5)
    with ng.backend("triton"):
        results = problem.run()
    with ng.backend("reference"):
        for got, want in zip(results, problem.run(), strict=True):
            assert_near(got, want, 0.002)
