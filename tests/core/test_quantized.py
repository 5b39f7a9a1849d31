import pytest
import torch

import narrowgauge as ng
from support.compare import assert_same_cast
from support.problems import gaussian

ONES = torch.ones(130, 200).to(torch.float8_e4m3fn)


def test_parts_from_elsewhere_decode_block_by_block():
    q = ng.Quantized(data=ONES, scale=torch.tensor([[1.0, 2.0], [3.0, 4.0]]), format="fp8_128x128")
    values = q.dequantize(torch.bfloat16)
    assert values.dtype == torch.bfloat16
    assert [values[127, 127], values[0, 128], values[128, 0], values[129, 199]] == [1, 2, 3, 4]


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("swizzle", [False, True])
def test_stacked_matrices_are_the_cast_of_their_stack(format, dim, swizzle, device):
    x = gaussian(3, 160, 288, device="cpu")
    got = ng.Quantized.stack([ng.quantize(matrix, format, dim=dim, swizzle=swizzle) for matrix in x]).to(
        device
    )
    assert_same_cast(got, ng.quantize(x, format, dim=dim, swizzle=swizzle))
    assert (got.device, got.to("meta").scale.device.type) == (device, "meta")


@pytest.mark.parametrize("dims", [[], [-1, -2]])
def test_unlike_matrices_do_not_stack(dims):
    with pytest.raises(ValueError, match="one or more matrices of one shape, format, dim"):
        ng.Quantized.stack([ng.quantize(torch.ones(32, 32), "mxfp8", dim=dim) for dim in dims])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": torch.ones(130, 1)}, ValueError, r"scale must have shape \(130, 2\) .* got \(130, 1\)"),
        ({"dim": -2}, ValueError, r"scale must have shape \(200, 2\)"),
        ({"scale": torch.ones(130, 2).half()}, TypeError, "scale must be torch.float32; got torch.float16"),
        ({"scale": torch.ones(130, 2, device="meta")}, ValueError, "scale must be on cpu.*got meta"),
        ({"data": ONES.float()}, TypeError, "data must be torch.float8_e4m3fn; got torch.float32"),
        ({"format": "fp8"}, ValueError, "'fp8_1x128', 'fp8_128x128', .*'nvfp4'; got 'fp8'"),
        ({"dim": -1.0}, ValueError, "dim must be the int -1 or -2; got -1.0"),
        ({"offs": [130]}, TypeError, "offs must be a tensor; got list"),
        ({"decode_scale": torch.ones(())}, ValueError, "no tensor-wide scale"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        ng.Quantized(**{"data": ONES, "scale": torch.ones(130, 2), "format": "fp8_1x128"} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_it_changes_device_in_deterministic_mode(format, device, dirty_memory):
    q = ng.quantize(torch.linspace(-3, 3, 64 * 32).view(64, 32), format, dim=-2)
    assert torch.equal(q.to(device).to("cpu").dequantize(), q.dequantize())
