import pytest
import torch

import narrowgauge as ng

ONES = torch.ones(130, 200).to(torch.float8_e4m3fn)


def test_parts_from_elsewhere_decode_block_by_block():
    q = ng.Quantized(data=ONES, scale=torch.tensor([[1.0, 2.0], [3.0, 4.0]]), format="fp8_128x128")
    values = q.dequantize(torch.bfloat16)
    assert values.dtype == torch.bfloat16
    assert [values[127, 127], values[0, 128], values[128, 0], values[129, 199]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": torch.ones(130, 1)}, ValueError, r"scale must have shape \(130, 2\) .* got \(130, 1\)"),
        ({"dim": -2}, ValueError, r"scale must have shape \(200, 2\)"),
        ({"scale": torch.ones(130, 2).half()}, TypeError, "scale must be torch.float32; got torch.float16"),
        ({"scale": torch.ones(130, 2, device="meta")}, ValueError, "scale must be on cpu.*got meta"),
        ({"data": ONES.float()}, TypeError, "data must be torch.float8_e4m3fn; got torch.float32"),
        ({"format": "fp8"}, ValueError, "'fp8_1x128', 'fp8_128x128', .*'nvfp4'; got 'fp8'"),
        ({"offs": [130]}, TypeError, "offs must be a tensor; got list"),
        ({"decode_scale": torch.ones(())}, ValueError, "no tensor-wide scale"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        ng.Quantized(**{"data": ONES, "scale": torch.ones(130, 2), "format": "fp8_1x128"} | change)
