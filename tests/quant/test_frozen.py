"""Frozen weights' operands: which values change on the way to the tensor cores, and which do not."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm.reference import values
from narrowgauge.gemm.weights import cast_weight
from narrowgauge.quant.frozen import freeze
from narrowgauge.quant.recipe import RECIPES
from support.adapted import STORED
from support.compare import assert_near, assert_same_bits
from support.problems import ends_of, gaussian

pytestmark = pytest.mark.any_kernel


def operands(q, backend, recipe="fp8", sizes=None):
    """Each group's (N, K) matrix as fprop sees it, and as dgrad does."""
    groups, outputs, inputs = q.shape
    sizes = sizes or [1] * groups
    blocks = plan_blocks(ends_of(sizes, q.device), sum(sizes), backend)
    casts = cast_weight(
        [freeze("w", q)], RECIPES[recipe], torch.bfloat16, backend, fprop=True, dgrad=True, blocks=blocks
    )
    if recipe == "bf16":
        return casts.fprop[0].values, casts.dgrad[0].values.mT
    rowwise, colwise = (torch.stack([values(each[0], g) for g in range(groups)]) for each in casts)
    assert not rowwise[-1, :, inputs:].any()
    assert not colwise[-1, :, outputs:].any()
    return rowwise[:, :, :inputs], colwise[:, :, :outputs].mT


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("format", [*STORED, "mxfp8_e5m2"])
def test_the_kernel_has_the_references_bits(format, dim, backend, device, launches):
    w = gaussian(2, 160, 224, device=device) * gaussian(2, 160, 1, device=device, seed=1).exp()
    q = ng.quantize(w, format, dim=dim)
    for recipe in ("fp8", "bf16"):
        launches.clear()
        got = operands(q, backend, recipe)
        assert backend == "reference" or "convert_frozen_tiles" in launches
        assert_same_bits(*got)
        assert_same_bits(got[0], operands(q, "reference", recipe)[0])
    folded, stored = operands(q, backend)[0], q.dequantize()
    assert_near(folded, stored, {"fp8_1x128": 0.03, "nvfp4": 0.03, "mxfp8": 1e-5}.get(format, 0) or 1e-5)
    if format in ("fp8_128x128", "mxfp4"):
        assert torch.equal(folded, stored)


@pytest.mark.parametrize(("spread", "is_exact"), [(14, True), (15, False)])
def test_mxfp4_folds_exactly_while_a_blocks_scales_lie_within_2_to_the_14(spread, is_exact, backend, device):
    w = torch.tensor([6, 0.5, 1.5, -3], device=device).repeat(1, 2, 8)
    w[0, 1] *= 2.0**-spread
    assert torch.equal(operands(ng.quantize(w, "mxfp4"), backend)[0], w) == is_exact


def test_a_scale_over_zeros_does_not_coarsen_its_block(backend, device):
    """Quantizers give an all-zero channel a scale of one."""
    q = ng.quantize(gaussian(1, 8, 128, device=device) * 2.0**-20, "fp8_1x128")
    q.data.view(torch.uint8)[0, 3], q.scale[0, 3] = 0, 1
    assert_near(operands(q, backend)[0], q.dequantize(), 0.03)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_1x128"])
def test_swizzled_scales_and_gaps_change_nothing(format, backend, device):
    w = gaussian(4, 32, 64, device=device)
    plain = ng.quantize(w, format)
    second = None if plain.decode_scale is None else plain.decode_scale[::2]
    gaps = ng.Quantized(data=plain.data[::2], scale=plain.scale[::2], format=format, decode_scale=second)
    want = operands(plain, backend)[0]
    assert_same_bits(operands(ng.quantize(w, format, swizzle=True), backend)[0], want)
    assert_same_bits(operands(gaps, backend, sizes=[1, 1])[0], want[::2])


def test_whole_fp8_blocks_are_read_where_they_lie(device):
    q = ng.quantize(gaussian(2, 130, 256, device=device), "fp8_128x128")
    blocks = plan_blocks(ends_of([1, 1], device), 2, "reference")
    for weight, fprop in ((q, True), (q.mT, False)):
        how = {"fprop": fprop, "dgrad": not fprop, "blocks": blocks}
        casts = cast_weight([freeze("w", weight)], RECIPES["fp8"], torch.bfloat16, "reference", **how)
        assert [each.data.data_ptr() for each in (*casts.fprop, *casts.dgrad)] == [q.data.data_ptr()]
