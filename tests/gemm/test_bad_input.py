import pytest
import torch

import narrowgauge as ng

X, W = torch.ones(6, 16, dtype=torch.bfloat16), torch.ones(2, 16, 8, dtype=torch.bfloat16)
OFFS = torch.tensor([2, 6], dtype=torch.int32)
QX, QW = ng.quantize(X, "fp8_1x128"), ng.quantize(W, "fp8_128x128", dim=-2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[None]}, ValueError, r"x must have shape \(M, K\); got \(1, 6, 16\)"),
        ({"x": X.int()}, TypeError, "x must be torch.bfloat16 or .*; got torch.int32"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor; got a sparse"),
        ({"x": QX}, TypeError, "x must be a tensor; got Quantized"),
        ({"w": W[0]}, ValueError, r"w must have shape \(G, K=16, N\); got \(16, 8\)"),
        ({"w": W.mT}, ValueError, r"w must have shape \(G, K=16, N\); got \(2, 8, 16\)"),
        ({"w": W.float()}, TypeError, "must be torch.bfloat16; got torch.float32"),
        ({"w": W.to("meta")}, ValueError, "w must be on cpu.*; got meta"),
        ({"offs": [2, 6]}, TypeError, "offs must be a tensor; got list"),
        ({"offs": None}, TypeError, "offs must be a tensor; got NoneType"),
        ({"offs": OFFS.long()}, TypeError, "offs must be torch.int32; got torch.int64"),
        ({"offs": OFFS[:1]}, ValueError, r"offs must have shape \(G=2\); got \(1,\)"),
        ({"offs": OFFS.to("meta")}, ValueError, "offs must be on cpu.*; got meta"),
        ({"offs": OFFS.flip(0)}, ValueError, r"never fall; got offs\[1\] = 2 after 6"),
        ({"offs": OFFS - 3}, ValueError, r"never fall; got offs\[0\] = -1 after 0"),
        ({"offs": OFFS + 1}, ValueError, r"must not exceed the 6 rows; got offs\[1\] = 7"),
        ({"offs": OFFS + 1, "recipe": "bf16"}, ValueError, "must not exceed the 6 rows"),
        (
            {"recipe": "int8"},
            ValueError,
            "recipe must be one of 'bf16', 'fp8', 'mxfp8', 'mxfp4', 'nvfp4', 'nvfp4a16', 'auto'; got",
        ),
        ({"bias": W[0, 0]}, ValueError, r"bias must have shape \(G=2, N=8\); got \(8,\)"),
        ({"bias": W[:, 0].to("meta")}, ValueError, "bias must be on cpu.*; got meta"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be .*; got torch.int8"),
        ({"x": X[:1].expand(2**30, -1)}, ValueError, "at most 1073741824; got 1073741824 rows"),
        ({"w": W[..., :1].expand(-1, -1, 2**30)}, ValueError, r"G \* N must be at most 1073741824"),
    ],
)
def test_grouped_mm(change, error, message):
    with pytest.raises(error, match=message):
        ng.grouped_mm(**{"x": X, "w": W, "offs": OFFS} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": W}, r"weight must have shape \(N, K\); got \(2, 16, 8\)"),
        ({"x": X.T}, r"x must have shape \(..., K=16\); got \(16, 6\)"),
        ({"bias": X[0]}, r"bias must have shape \(N=8\); got \(16,\)"),
        ({"x": X[:1].expand(2**32, -1)}, "at most 1073741824; got 4294967296 rows"),
        ({"x": X[:1].expand(2**16, 2**16, -1)}, "at most 1073741824; got 4294967296 rows"),
    ],
)
def test_linear(change, message):
    with pytest.raises(ValueError, match=message):
        ng.linear(**{"x": X, "weight": W[0].T} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qx": X}, TypeError, "qx must be a Quantized.*; got Tensor"),
        (
            {"qx": ng.quantize(X, "fp8_1x128", dim=-2)},
            ValueError,
            "qx must be cast along K, with dim=-1; got dim=-2",
        ),
        ({"qw": ng.quantize(W, "fp8_1x128")}, ValueError, "qw must be cast along K, with dim=-2; got dim=-1"),
        ({"qx": ng.quantize(X, "fp8_128x128", dim=-2, offs=OFFS)}, ValueError, "qx was padded"),
        (
            {"qw": ng.quantize(W.mT, "fp8_128x128")},
            ValueError,
            r"qw must have shape \(G, K=16, N\); got \(2, 8, 16\)",
        ),
        ({"qx": ng.quantize(X, "nvfp4")}, ValueError, "blocks to line up; got nvfp4 and fp8_128x128"),
        (
            {"qx": ng.quantize(X, "nvfp4"), "qw": ng.quantize(W.mT, "nvfp4")},
            ValueError,
            "qw must be cast along K, with dim=-2; got dim=-1",
        ),
        (
            {"qx": ng.quantize(X, "nvfp4"), "qw": ng.quantize(W.repeat(1, 2, 1), "mxfp4", dim=-2)},
            ValueError,
            r"qw must have shape \(G, K=16, N\); got \(2, 32, 8\)",
        ),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype must be .*; got torch.float64"),
    ],
)
def test_scaled_grouped_mm(change, error, message):
    with pytest.raises(error, match=message):
        ng.scaled_grouped_mm(**{"qx": QX, "qw": QW, "offs": OFFS} | change)
