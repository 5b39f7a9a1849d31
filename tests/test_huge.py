"""Tensors of more than 2^31 elements, and grids taller than 65,535. The last rows are what wraps."""

import pytest
import torch

import narrowgauge as ng
from support import layers
from support.compare import assert_all_near, assert_near, assert_same_bits
from support.problems import RECIPES, TOLERANCE, Problem, ends_of, gaussian

pytestmark = [pytest.mark.gpu, pytest.mark.huge, pytest.mark.xdist_group("huge")]


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)], autouse=True)
def kernels(request, dirty_memory):
    if torch.cuda.get_device_properties(0).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    with ng.backend(request.param):
        yield
    torch.cuda.empty_cache()


def zeros_ending_in(last, rows):
    tensor = last.new_zeros(rows, *last.shape[1:])
    tensor[-len(last) :] = last
    return tensor


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize(("rows", "columns"), [(524_288 + 200, 4096), (1_079_839, 2048), (262_141, 128)])
def test_casting_many_rows(rows, columns, dim, device):
    last = gaussian(128 + rows % 128, columns, device=device)
    got, want = (
        ng.quantize(zeros_ending_in(last, rows), "fp8_1x128", dim=dim),
        ng.quantize(last, "fp8_1x128", dim=dim),
    )
    assert_same_bits(got.data[-len(last) :], want.data)
    assert_same_bits(got.scale[-len(last) :] if dim == -1 else got.scale[:, -2:], want.scale)


@pytest.mark.parametrize(("format", "dim"), [("mxfp8", -1), ("nvfp4", -2)])
@pytest.mark.parametrize(("rows", "columns"), [(524_288 + 160, 4096), (1_079_840, 4096), (8_388_640, 32)])
def test_microscaling_many_rows(rows, columns, format, dim, device):
    last = gaussian(128 + rows % 128, columns, device=device)
    x = zeros_ending_in(last, rows)
    got, want = (ng.quantize(tensor, format, dim=dim) for tensor in (x, last))
    assert_same_bits(got.data.view(torch.uint8)[-len(want.data) :], want.data.view(torch.uint8))
    assert_same_bits(got.scale[-len(want.scale) :, -want.scale.shape[1] :], want.scale)
    if dim == -1:
        got, want = (ng.quantize(tensor, format, swizzle=True).scale for tensor in (x, last))
        assert_same_bits(got[-len(want) :], want)


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp8"])
@pytest.mark.parametrize("stride", [2**24 - 16, 2**24 + 16])
@pytest.mark.parametrize("transposed", [False, True])
def test_casting_a_narrow_view_of_a_huge_buffer(transposed, stride, format, device):
    view = torch.empty(160, stride, dtype=torch.bfloat16, device=device)[:, -128:]
    view.copy_(gaussian(160, 128, device=device))
    view = view.T if transposed else view
    assert_same_bits(ng.quantize(view, format).data, ng.quantize(view.contiguous(), format).data)


@pytest.mark.parametrize("recipe", [*RECIPES, "mxfp8"])
def test_multiplying_many_rows(recipe, device):
    rows, small = 1_079_839, Problem.draw([0, 300], 2048, 2048, device, bias=True)
    x, grad = zeros_ending_in(small.x, rows), zeros_ending_in(small.grad, rows)
    out, dx, dw, dbias = Problem(x, small.w, ends_of([rows - 300, 300], device), grad, small.bias).run(
        recipe=recipe, exact=True
    )
    for got, want in zip((out[-300:], dx[-300:], dw, dbias), small.exact(), strict=True):
        assert_near(got, want, TOLERANCE[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_multiplying_by_many_experts(recipe, device):
    small = Problem.draw([300], 7168, 2048, device)
    w = zeros_ending_in(small.w.mT, 256).mT
    out, dx, dw = small._replace(w=w, offs=ends_of([0] * 255 + [300], device)).run(recipe=recipe)
    for got, want in zip((out, dx, dw[-1:]), small.exact(), strict=True):
        assert_near(got, want, TOLERANCE[recipe])
    assert not dw[:-1].any()


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_layer_of_many_rows(recipe, device):
    small = layers.Layer.draw(300, 2048, 1024, 2, 4, device)
    large = layers.Layer(*(zeros_ending_in(t, 270_000) if t.dim() == 2 else t for t in small))
    results = [result[-300:] for result in large.run(recipe=recipe)]
    assert_all_near(results, small.exact(), layers.TOLERANCE[recipe])


def test_a_symmetric_product_of_many_rows(device):
    last = gaussian(200, 64, device=device)
    out = ng.syrk(zeros_ending_in(last, 46_600))
    assert_near(out[-200:, -200:], last.double() @ last.double().T, 0.003)
    assert not out[-200:, :-200].any()


def test_muon_on_many_experts(device):
    last = gaussian(1, 1024, 2048, device=device)
    weights = [torch.nn.Parameter(last.new_zeros(count, 1024, 2048)) for count in (1030, 1)]
    for weight in weights:
        weight.grad = zeros_ending_in(last, len(weight))
        ng.optim.Muon([weight]).step()
    assert_near(weights[0][-1:], weights[1], 0.03)
    assert not weights[0][:-1].any()
