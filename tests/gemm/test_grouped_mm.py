from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.gemm import tiles
from narrowgauge.runtime import plans
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.problems import RECIPES, TOLERANCE, Problem, ends_of, gaussian, nvfp4_by_row

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def assert_matches_reference(problem, **options):
    """The operands are the same bits, so only the order of the sums and the last rounding may differ."""
    results = problem.run(**options)
    with ng.backend("reference"):
        for got, want in zip(results, problem.run(**options), strict=True):
            assert got.dtype == want.dtype
            assert_near(got, want, 0.004)
    return results


@each_recipe
@pytest.mark.parametrize("gradient_scale", [1, 2**-30, 2**-40])
def test_output_and_gradients_are_near_float64(recipe, gradient_scale, backend, device):
    problem = Problem.draw([150, 0, 77], 272, 144, device, tail=20, bias=True)
    problem.grad.mul_(gradient_scale)
    for got, want in zip(problem.run(recipe=recipe), problem.exact(), strict=True):
        assert got.dtype == torch.bfloat16
        assert_near(got, want, TOLERANCE[recipe])


@pytest.mark.replayed
@each_recipe
@given(
    sizes=st.lists(st.integers(0, 140), min_size=1, max_size=3).filter(any),
    tail=st.integers(0, 130),
    inputs=st.integers(1, 18),
    outputs=st.integers(1, 18),
    transposed=st.booleans(),
)
@example(sizes=[64, 65, 128], tail=0, inputs=25, outputs=17, transposed=False)
def test_ragged_groups_match_the_reference(recipe, sizes, tail, inputs, outputs, transposed, backend, device):
    problem = Problem.draw(sizes, 16 * inputs, 16 * outputs, device, tail=tail, transposed=transposed)
    out, dx, dw = assert_matches_reference(problem, recipe=recipe)
    assert not out[sum(sizes) :].any()
    assert not dx[sum(sizes) :].any()
    assert dw.stride() == problem.w.stride() or len(sizes) == 1


@pytest.mark.replayed
@each_recipe
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (131, 7), (200, 259)])
def test_odd_sizes_match_the_reference(recipe, inputs, outputs, transposed, backend, device):
    problem = Problem.draw([3, 70], inputs, outputs, device, tail=2, bias=True, transposed=transposed)
    assert_matches_reference(problem, recipe=recipe)


@each_recipe
def test_any_strides_match_dense_tensors(recipe, backend, device):
    wide = Problem.draw([40, 30], 96, 64, device, bias=True)
    offs = wide.offs.repeat_interleave(2)[::2]
    strided = Problem(
        wide.x[:, 1::2], wide.w[:1, ::2, ::2].expand(2, -1, -1), offs, wide.grad[:, 1:33], wide.bias[:, ::2]
    )
    dense = Problem(*(tensor.contiguous() for tensor in strided))
    for got, want in zip(strided.run(recipe=recipe), dense.run(recipe=recipe), strict=True):
        assert_near(got, want, 1e-3)


@each_recipe
def test_the_gradient_of_a_sum_has_no_strides_at_all(recipe, backend, device):
    problem = Problem.draw([40, 30], 48, 32, device)
    problem = problem._replace(grad=problem.grad.new_ones(()).expand(70, 32))
    for got, want in zip(problem.run(recipe=recipe), problem.exact(), strict=True):
        assert_near(got, want, TOLERANCE[recipe])


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_keep_their_dtype(recipe, dtype, backend, device):
    problem = Problem.draw([70, 60], 144, 144, device, bias=True, transposed=False, dtype=dtype)
    for got, want in zip(problem.run(recipe=recipe), problem.exact(), strict=True):
        assert got.dtype == dtype
        assert_near(got, want, TOLERANCE[recipe] * (2 if recipe == "bf16" else 1))


@each_recipe
def test_float32_output_is_not_rounded_on_the_way(recipe, backend, device):
    x, w, offs, *_ = Problem.draw([100], 256, 144, device)
    out = ng.grouped_mm(x, w, offs, recipe=recipe, out_dtype=torch.float32)
    if recipe == "fp8":
        x, w = ng.quantize(x, "fp8_1x128").dequantize(), ng.quantize(w, "fp8_128x128").dequantize()
    elif recipe == "nvfp4":
        x, w = nvfp4_by_row(x).to(device), ng.quantize(w, "nvfp4", dim=-2).dequantize()
    # Rounding to bfloat16 would cost 1.7e-3. Within a panel, FP8 tensor cores cost about 1e-4.
    assert_near(out, x.double() @ w[0].double(), 4e-4)


@each_recipe
@pytest.mark.parametrize("wanted", ["x", "w", "bias"])
def test_one_gradient_alone_is_the_same_and_skips_the_others(recipe, wanted, backend, device, launches):
    problem = Problem.draw([40, 30], 48, 32, device, bias=True)
    want = problem.run(recipe=recipe)[1 + ["x", "w", "bias"].index(wanted)]
    leaf = getattr(problem, wanted).requires_grad_()
    out = ng.grouped_mm(problem.x, problem.w, problem.offs, recipe=recipe, bias=problem.bias)
    before = len(launches)
    out.backward(problem.grad)
    assert_same_bits(leaf.grad, want)
    assert sum("gemm" in name for name in launches[before:]) == (wanted != "bias" and backend != "reference")


@pytest.mark.large
@each_recipe
def test_repeats_give_the_same_bits_and_leave_the_inputs_alone(recipe, backend, device):
    sizes, width, repeats = ([1500, 3, 2600, 900], 2304, 30) if device.type == "cuda" else ([150, 3], 144, 2)
    problem = Problem.draw(sizes, width, width, device, tail=9, bias=True)
    originals = [tensor.clone() for tensor in problem]
    first = problem.run(recipe=recipe)
    for _ in range(repeats):
        for got, want in zip(problem.run(recipe=recipe), first, strict=True):
            assert torch.equal(got, want)
    for tensor, original in zip(problem, originals, strict=True):
        assert_same_bits(tensor, original)


@pytest.mark.replayed
@each_recipe
def test_nan_stays_in_its_row_and_its_group(recipe, backend, device):
    problem = Problem.draw([40, 30], 272, 48, device)
    problem.x[40, 5] = problem.grad[41, 7] = torch.nan
    out, dx, dw = problem.run(recipe=recipe)
    assert out.isnan().any(1).nonzero().tolist() == [[40]]
    assert dx.isnan().any(1).nonzero().tolist() == [[41]]
    assert dw[0].isfinite().all()
    assert dw[1, 5].isnan().all()
    assert dw[1, :, 7].isnan().all()
    assert dw[1, 128:, 8:].isfinite().all()


@pytest.mark.replayed
@each_recipe
def test_a_nan_expert_harms_no_other_nor_the_tail(recipe, backend, device):
    problem = Problem.draw([40, 30, 20], 48, 48, device, tail=10, bias=True)
    problem.w[[0, 2]] = problem.bias[[0, 2]] = torch.nan
    for result in problem.run(recipe=recipe)[:2]:
        assert result[40:70].isfinite().all()
        assert not result[90:].any()


@pytest.mark.parametrize(("rows", "groups"), [(16384, 1), (16384, 8), (128000, 8)])
@pytest.mark.parametrize(("outputs", "inputs"), [(8192, 5120), (1536, 5120), (2048, 7168)])
def test_fp8_keeps_only_narrow_copies_for_backward(rows, groups, outputs, inputs):
    x = torch.empty(rows, inputs, dtype=torch.bfloat16, device="meta", requires_grad=True)
    w = torch.empty(groups, inputs, outputs, dtype=torch.bfloat16, device="meta", requires_grad=True)
    out = ng.grouped_mm(x, w, x.new_empty(groups, dtype=torch.int32))
    kept = [tensor for tensor in out.grad_fn.saved_tensors if tensor is not None]
    assert 1 <= sum(tensor.untyped_storage().nbytes() for tensor in kept) / (x.numel() + w.numel()) <= 1.1


def test_fp8_keeps_nothing_for_a_gradient_that_nobody_wants():
    x, w = torch.ones(1024, 256, requires_grad=True), torch.ones(1, 256, 128)
    out = ng.grouped_mm(x, w, ends_of([1024], "cpu"))
    kept = [tensor for tensor in out.grad_fn.saved_tensors if tensor is not None]
    assert sum(tensor.numel() for tensor in kept if tensor.dtype == torch.uint8) == w.numel()


@each_recipe
@pytest.mark.parametrize("leading", [(), (2, 35)])
def test_linear_follows_torchs(recipe, leading, backend, device):
    shapes = [(*leading, 144), (80, 144), (80,)]
    leaves = [gaussian(*shape, device=device, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    doubles = [leaf.detach().double().requires_grad_() for leaf in leaves]
    out, want = ng.linear(*leaves, recipe=recipe), torch.nn.functional.linear(*doubles)
    assert out._base is None
    grad = gaussian(*out.shape, device=device, seed=3)
    out.backward(grad)
    want.backward(grad.double())
    assert_near(out, want, TOLERANCE[recipe])
    for leaf, double in zip(leaves, doubles, strict=True):
        assert_near(leaf.grad, double.grad, TOLERANCE[recipe])


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
def test_tiles_keep_their_bits_whichever_program_takes_them(recipe, device, dirty_memory):
    problem = Problem.draw([1500, 0, 2077, 300], 1024, 2304, device, tail=200, bias=True)
    want = problem.run(recipe=recipe)
    assert_all_near(want, problem.exact(), TOLERANCE[recipe])
    for programs in (1, 7):
        with mock.patch("narrowgauge.gemm.hopper.launchers.multiprocessors", return_value=programs):
            plans.forget()
            assert_all_same(problem.run(recipe=recipe), want)


@pytest.mark.hopper
def test_programs_in_lockstep_may_share_the_chip_with_other_streams(device, dirty_memory):
    problem = Problem.draw([5000, 0, 6077, 300], 128 * tiles.LOCKSTEP_K_BLOCKS, 2304, device, tail=200)
    want = problem.run()
    assert_near(want[0], problem.exact()[0], TOLERANCE["fp8"])
    # Without gradients the casts are other kernels, which must be loaded beforehand too.
    streams, results = [torch.cuda.Stream() for _ in range(2)], [ng.grouped_mm(*problem[:3])]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # This holds part of an SM, and so keeps one program waiting.
        torch.cuda._sleep(10**8)
    for stream in streams * 2:
        with torch.cuda.stream(stream):
            results.append(ng.grouped_mm(*problem[:3]))
    torch.cuda.synchronize()
    assert_all_same(results, [want[0]] * 5)
