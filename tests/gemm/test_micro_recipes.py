"""What the mxfp8 and nvfp4 recipes compute, and `scaled_grouped_mm` on their formats."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.core.operand import empty_blockwise
from narrowgauge.quant.blockwise.cast import cast_fp8
from support.compare import assert_near, assert_same_bits
from support.problems import TOLERANCE, Problem, ends_of, gaussian, nvfp4_by_row

each_path = pytest.mark.parametrize("exact", [False, True], ids=["folded", "exact"])


def rounded(x, format, dim):
    """x's values in a format, with partial blocks allowed."""
    x = x.cpu().movedim(dim, -1)
    with ng.backend("reference"):
        values = ng.quantize(F.pad(x, (0, -x.shape[-1] % 32)), format).dequantize()
    return values[..., : x.shape[-1]].movedim(-1, dim)


def by_group(x, offs, format, dim):
    bounds = [0, *offs.tolist(), len(x)]
    return torch.cat([rounded(x[start:end], format, dim) for start, end in itertools.pairwise(bounds)])


def mxfp8_products(problem):
    """In float64, with each operand in MXFP8 along the dimension that its product sums."""
    x, w, offs, grad, bias = (None if tensor is None else tensor.cpu() for tensor in problem)
    out = Problem(rounded(x, "mxfp8", 1), rounded(w, "mxfp8", 1), offs, grad, bias).exact()[0]
    dx = Problem(x, rounded(w, "mxfp8", 2), offs, rounded(grad, "mxfp8", 1), None).exact()[1]
    dw = Problem(by_group(x, offs, "mxfp8", 0), w, offs, by_group(grad, offs, "mxfp8", 0), None).exact()[2]
    return out, dx, dw


@each_path
@given(
    sizes=st.lists(st.integers(0, 140), min_size=1, max_size=3).filter(any),
    tail=st.integers(0, 130),
    inputs=st.integers(1, 10),
    outputs=st.integers(1, 10),
    transposed=st.booleans(),
)
@example(sizes=[1, 31, 33, 127, 129], tail=0, inputs=9, outputs=9, transposed=False)
def test_ragged_mxfp8_is_the_product_of_mxfp8_operands(
    exact, sizes, tail, inputs, outputs, transposed, backend, device
):
    problem = Problem.draw(sizes, 16 * inputs, 16 * outputs, device, tail=tail, transposed=transposed)
    results = problem.run(recipe="mxfp8", exact=exact)
    # Rounding the result to bfloat16 costs up to 0.002; any other choice of scales would cost 0.03.
    for got, want in zip(results, mxfp8_products(problem), strict=True):
        assert_near(got, want, 0.0025)


@each_path
@pytest.mark.parametrize("gradient_scale", [1, 2**-40])
def test_mxfp8_is_near_float64(exact, gradient_scale, backend, device):
    problem = Problem.draw([150, 0, 77], 272, 144, device, tail=20, bias=True)
    problem.grad.mul_(gradient_scale)
    for got, want in zip(problem.run(recipe="mxfp8", exact=exact), problem.exact(), strict=True):
        assert_near(got, want, TOLERANCE["mxfp8"])


@pytest.mark.replayed
@pytest.mark.any_kernel
@each_path
@pytest.mark.parametrize(
    ("sizes", "tail", "inputs", "outputs"),
    [([0, 0], 0, 32, 32), ([], 5, 32, 32), ([3, 4], 5, 0, 32), ([3, 4], 5, 32, 0), ([3, 70], 2, 131, 7)],
)
def test_mxfp8_takes_empty_and_odd_sizes(exact, sizes, tail, inputs, outputs, backend, device):
    problem = Problem.draw(sizes, inputs, outputs, device, tail=tail, bias=True)
    for got, want in zip(problem.run(recipe="mxfp8", exact=exact), mxfp8_products(problem), strict=False):
        assert_near(got, want, 0.0025)


@each_path
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_mxfp8_gradient_alone_is_the_same(exact, wanted, device):
    problem = Problem.draw([40, 30], 48, 32, device)
    want = problem.run(recipe="mxfp8", exact=exact)[1 + wanted]
    leaf = problem[wanted].requires_grad_()
    ng.grouped_mm(*problem[:3], recipe="mxfp8", exact=exact).backward(problem.grad)
    assert_same_bits(leaf.grad, want)


@each_path
def test_mxfp8_compiles_to_eagers_bits(exact, device):
    problem = Problem.draw([40, 30], 48, 32, device, tail=3, bias=True)
    compiled = torch.compile(ng.grouped_mm, fullgraph=True, backend="aot_eager")
    for got, want in zip(
        *(problem.run(f, recipe="mxfp8", exact=exact) for f in (compiled, ng.grouped_mm)), strict=True
    ):
        assert_same_bits(got, want)


@pytest.mark.hopper
@each_path
def test_only_folded_mxfp8_runs_on_fp8_tensor_cores(exact, device, launches):
    Problem.draw([70, 131], 256, 144, device).run(recipe="mxfp8", exact=exact)
    assert [name for name in launches if "gemm" in name] == [f"hopper_{'bf16' if exact else 'fp8'}_gemm"] * 3


@pytest.mark.parametrize("height", [1, 128])
def test_folding_changes_only_values_far_below_their_blocks_largest(height, backend, device):
    x = (gaussian(256, 256, device=device) * gaussian(256, 256, device=device, seed=1).mul(4).exp2()).float()
    panels = empty_blockwise(x, 1, 256, 256, height)
    cast_fp8(x, panels, None, backend=backend, rule="mxfp8")
    scale = panels.scale[:, 0].T.repeat_interleave(height, 0).repeat_interleave(128, 1).cpu()
    folded = panels.data[:, 0].transpose(0, 1).flatten(1).float().cpu() * scale

    x = x.cpu()
    amax = (
        x.abs()
        .view(-1, height, 2, 128)
        .amax((1, 3), keepdim=True)
        .expand(-1, height, 2, 128)
        .reshape(256, 256)
    )
    kept = x.abs() >= amax / 14336
    assert torch.equal(folded[kept], rounded(x, "mxfp8", 1)[kept])
    assert not torch.equal(folded, rounded(x, "mxfp8", 1))
    assert ((folded - x).abs() <= amax / 229376)[~kept].all()


@pytest.mark.replayed
@each_path
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_mxfp8_spoils_only_the_sums_that_a_nan_or_inf_is_in(exact, poison, backend, device):
    problem = Problem.draw([40, 30], 144, 48, device)
    problem.x[40, 5] = problem.grad[41, 7] = problem.w[0, 130, 9] = poison
    for got, want in zip(problem.run(recipe="mxfp8", exact=exact), problem.exact(), strict=True):
        assert torch.equal(got.isnan(), ~want.isfinite())


@pytest.mark.parametrize("transposed", [False, True])
def test_nvfp4_passes_gradients_straight_through_to_its_own_operands(transposed, backend, device):
    problem = Problem.draw([70, 0, 131], 208, 144, device, tail=9, bias=True, transposed=transposed)
    problem.x[70:] *= 1e4
    problem.w[2] *= 1e-4
    x, w = nvfp4_by_row(problem.x), rounded(problem.w, "nvfp4", 1)
    wanted = problem._replace(x=x.to(device), w=w.to(device)).exact()
    for got, want in zip(problem.run(recipe="nvfp4"), wanted, strict=True):
        for part in (slice(0, 1), slice(2, 3)) if len(got) == 3 else (slice(0, 70), slice(70, None)):
            assert_near(got[part], want[part], 0.0025)


@pytest.mark.parametrize(
    ("recipe", "exact", "most"), [("mxfp8", False, 1.1), ("mxfp8", True, 1.1), ("nvfp4", False, 0.6)]
)
def test_only_narrow_copies_are_kept_for_backward(recipe, exact, most):
    x = torch.empty(16384, 5120, dtype=torch.bfloat16, device="meta", requires_grad=True)
    w = torch.empty(8, 5120, 1536, dtype=torch.bfloat16, device="meta", requires_grad=True)
    out = ng.grouped_mm(x, w, x.new_empty(8, dtype=torch.int32), recipe=recipe, exact=exact)
    kept = sum(
        tensor.untyped_storage().nbytes() for tensor in out.grad_fn.saved_tensors if tensor is not None
    )
    assert most - 0.1 <= kept / (x.numel() + w.numel()) <= most


@pytest.mark.parametrize(
    ("x_format", "w_format", "swizzle", "x_sizes"),
    [
        ("nvfp4", "nvfp4", True, [70, 0, 121]),
        ("nvfp4", "nvfp4", True, [3, 150, 0, 48]),
        ("nvfp4", "nvfp4", False, None),
        ("mxfp8", "mxfp8", True, [70, 0, 121]),
        ("mxfp8_e5m2", "mxfp8", False, None),
        ("mxfp4", "mxfp4", True, None),
        ("mxfp8", "nvfp4", False, [70, 0, 121]),
        ("nvfp4", "mxfp4", True, None),
    ],
)
def test_scaled_products_equal_those_of_the_decoded_operands(
    x_format, w_format, swizzle, x_sizes, backend, device
):
    """x may have been cast in the product's groups, in others, or in none."""
    problem = Problem.draw([70, 0, 131], 224, 144, device)
    problem.x[70:] *= 3
    problem.w[2] *= 0.2
    offs = ends_of([70, 0, 121], device)
    qx = ng.quantize(problem.x, x_format, swizzle=swizzle, offs=x_sizes and ends_of(x_sizes, device))
    qw = ng.quantize(problem.w.mT, w_format, swizzle=swizzle).mT
    got = ng.scaled_grouped_mm(qx, qw, offs, out_dtype=torch.float32)
    assert_near(got, problem._replace(x=qx.dequantize(), w=qw.dequantize(), offs=offs).exact()[0], 1e-6)
    assert not got[-10:].any()


@pytest.mark.parametrize(
    ("options", "outlier", "bounds"),
    [
        ({"recipe": "fp8"}, 1e4, (0, 0.045)),
        ({"recipe": "fp8"}, 1e6, (0.5, 1)),
        ({"recipe": "mxfp8", "exact": True}, 1e6, (0, 0.045)),
    ],
)
def test_what_an_outlier_in_x_costs_the_other_channels_weight_gradient(options, outlier, bounds, device):
    problem = Problem.draw([128], 128, 128, device)
    problem.x[0, 0] = outlier
    got, want = (dw[:, 1:].double() for dw in (problem.run(**options)[2], problem.exact()[2]))
    assert bounds[0] < (got - want).norm() / want.norm() < bounds[1]
