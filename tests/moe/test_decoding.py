"""A few tokens without gradients skip the sort, and keep the sorted path's bits."""

import pytest
import torch
from torch.autograd import forward_ad

import narrowgauge as ng
from support.adapted import Adapted
from support.compare import assert_near, assert_same_bits
from support.families import FAMILIES
from support.layers import TOLERANCE, Layer

pytestmark = pytest.mark.any_kernel
UNSORTED = ["few_rows_gemm", "weighted_activation", "few_rows_gemm", "sum_token_rows"]


def decode(layer, **options):
    with torch.no_grad():
        return ng.moe.experts(*layer[:5], recipe="auto", **options)


@pytest.mark.replayed
@pytest.mark.parametrize(
    ("name", "format"),
    [("gpt-oss", None), ("biased", "fp8_128x128"), ("nemotron", "mxfp4"), ("deepseek", "nvfp4")],
)
def test_the_bits_are_those_of_the_sorted_path(name, format, backend, device, launches):
    tuned, family = Adapted.draw(name, 2, 160, 96, 24, 3, device), FAMILIES[name]
    own = tuned.layer
    own.ids[1, 1:] = torch.tensor([24, own.ids[0, 1]])
    weights = (own.gate_up, own.down) if format is None else tuned.frozen(name, format)
    # Strided, in bfloat16, and not finite in a slot without an expert.
    routing = own.weights.bfloat16().T.contiguous().T
    routing[0, 0] = torch.nan
    options = {"gate_up_bias": own.gate_up_bias, "down_bias": own.down_bias} if family.is_biased else {}

    def run(x):
        return ng.moe.experts(
            x, own.ids.int(), routing, *weights, recipe="auto", activation=family.activation, **options
        )

    launches.clear()
    got = run(own.x)
    assert backend == "reference" or set(launches) == set(UNSORTED)
    want = run(own.x.detach().requires_grad_()).detach()
    assert backend == "reference" or "order_slots" in launches
    assert got.isfinite().all()
    assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_token_with_a_gate_and_an_up(dtype, backend, device, launches):
    layer = Layer.draw(1, 72, 40, 3, 2, device, dtype=dtype)
    got = decode(layer._replace(gate_up=layer.gate_up.tensor_split(2, dim=1)))
    assert backend == "reference" or list(launches) == ["few_rows_gemm", *UNSORTED]
    assert got.dtype == dtype
    assert_near(got, layer.exact()[0], TOLERANCE["bf16"])


def test_tokens_that_would_share_experts_are_sorted(backend, device, launches):
    decode(Layer.draw(2, 32, 16, 15, 2, device))
    assert backend == "reference" or "order_slots" in launches


def test_a_bad_id_is_refused_on_the_cpu_and_ignored_on_a_gpu(backend, device):
    layer = Layer.draw(1, 32, 16, 3, 2, device)
    layer.ids[0, 1] = -1
    want = decode(layer)
    layer.ids[0, 1] = 2**32
    if device.type == "cpu":
        with pytest.raises(ValueError, match="expert_ids must be from 0 to 2"):
            decode(layer)
    else:
        assert_same_bits(decode(layer), want)


def test_a_tangent_is_not_dropped(backend, device):
    layer = Layer.draw(1, 32, 16, 3, 2, device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        decode(layer._replace(x=forward_ad.make_dual(layer.x, layer.x)))
