"""The casts' bits against torchao itself, so that a clone without the golden data checks them too."""

import pytest
import torch

import narrowgauge as ng
from support.compare import assert_same_bits

pytest.importorskip("torchao", reason="needs torchao, which the dev extra has")

from torchao.prototype.blockwise_fp8_training import kernels as blockwise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

each_dim = pytest.mark.parametrize("dim", [-1, -2])
MX_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp4": torch.float4_e2m1fn_x2,
}


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def x(request):
    """Rows of very different sizes, ties between codes, outliers and a block of zeros."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 256, generator=generator)
    x[:32] = torch.randint(-24, 25, (32, 256), generator=generator) / 4
    x[torch.rand(x.shape, generator=generator) < 0.002] *= 100
    x[-1, :128] = 0
    return (x * 2.0 ** torch.randint(-9, 9, (128, 1), generator=generator)).to(request.param)


def ours(x, device, format, dim, **options):
    """With `dim=-2`, by way of the transpose."""
    if dim == -1:
        return ng.quantize(x.to(device), format, **options)
    return ng.quantize(x.T.contiguous().to(device), format, dim=-2, **options).mT


def assert_same_bytes(got, want):
    assert_same_bits(got.view(torch.uint8), want.view(torch.uint8).reshape(got.shape))


@each_dim
@pytest.mark.parametrize(
    ("format", "theirs"),
    [
        ("fp8_1x128", blockwise.torch_blockwise_scale_act_quant_lhs),
        ("fp8_128x128", blockwise.torch_blockwise_scale_weight_quant),
    ],
)
def test_blockwise_fp8(format, theirs, dim, x, backend, device):
    (data, scale), q = theirs(x), ours(x, device, format, dim)
    assert_same_bytes(q.data, data)
    assert_same_bits(q.scale, scale)


@each_dim
@pytest.mark.parametrize("rule", ["rceil", "floor"])
@pytest.mark.parametrize("format", MX_ELEMENTS)
def test_mx(format, rule, dim, x, backend, device):
    scale, data = to_mx(x, MX_ELEMENTS[format], 32, ScaleCalculationMode[rule.upper()])
    q = ours(x, device, format, dim, rule=rule)
    assert_same_bytes(q.scale, scale)
    assert_same_bytes(q.data, data)


@each_dim
def test_nvfp4(dim, x, backend, device):
    decode_scale = x.abs().max().float() / 2688
    scale, data = nvfp4_quantize(x, 16, decode_scale)
    q = ours(x, device, "nvfp4", dim, rule="torchao", decode_scale=decode_scale.to(device))
    assert_same_bytes(q.scale, scale)
    assert_same_bytes(q.data, data)


def test_swizzled_scales(x, backend, device):
    x = torch.cat([x, x[:5]])[:, :160].contiguous()
    scale, _ = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL, is_swizzled_scales=True)
    assert_same_bytes(ng.quantize(x.to(device), "mxfp8", swizzle=True).scale, scale)
