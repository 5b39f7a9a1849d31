"""Inputs that have broken other grouped GEMMs, each with the right value."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.gemm import tiles
from support.compare import assert_near, assert_same_bits
from support.problems import RECIPES, TOLERANCE, Problem, ends_of

pytestmark = pytest.mark.parametrize("recipe", RECIPES)


def assert_near_float64(problem, recipe):
    results = problem.run(recipe=recipe)
    for got, want in zip(results, problem.exact(), strict=True):
        assert_near(got, want, TOLERANCE[recipe])
    return results


@pytest.mark.replayed
@pytest.mark.large
def test_empty_experts_get_exactly_zero_gradients(recipe, backend, device):
    widths = (2048, 768) if device.type == "cuda" else (256, 128)
    problem = Problem.draw([162, 0, 2577, 446, 0, 83], *widths, device, bias=True)
    _, _, dw, dbias = assert_near_float64(problem, recipe)
    assert not dw[[1, 4]].any()
    assert not dbias[[1, 4]].any()


@pytest.mark.replayed
@pytest.mark.parametrize("sizes", [[100, 200], [300]])
def test_the_tail_is_zero_and_enters_nothing(recipe, sizes, backend, device):
    problem = Problem.draw(sizes, 256, 128, device, tail=212, bias=True)
    out, dx, dw, dbias = assert_near_float64(problem, recipe)
    assert not out[300:].any()
    assert not dx[300:].any()
    without_tail = problem._replace(x=problem.x[:300], grad=problem.grad[:300]).run(recipe=recipe)
    assert_same_bits(dw, without_tail[2])
    assert_same_bits(dbias, without_tail[3])


@pytest.mark.any_kernel
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_no_tokens_at_all(recipe, compiled, backend, device):
    torch.compiler.reset()
    multiply = (
        torch.compile(ng.grouped_mm, fullgraph=True, backend="aot_eager") if compiled else ng.grouped_mm
    )
    out, dx, dw, dbias = Problem.draw([0] * 4, 256, 224, device, bias=True).run(multiply, recipe=recipe)
    assert (out.shape, dx.shape, dw.shape) == ((0, 224), (0, 256), (4, 256, 224))
    assert not dw.any()
    assert not dbias.any()


@pytest.mark.any_kernel
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"), [([], 16, 16), ([3, 4], 0, 16), ([3, 4], 16, 0), ([0], 16, 16)]
)
def test_any_other_size_may_be_zero(recipe, sizes, inputs, outputs, backend, device):
    assert_near_float64(Problem.draw(sizes, inputs, outputs, device, tail=5, bias=True), recipe)


@pytest.mark.replayed
@pytest.mark.large
def test_a_token_count_that_nothing_divides(recipe, backend, device):
    assert_near_float64(
        Problem.draw([16333], *((5120, 1536) if device.type == "cuda" else (256, 16)), device), recipe
    )


def test_a_loud_group_does_not_set_its_neighbours_scales(recipe, backend, device):
    sizes = [1, 31, 33, 127, 129]
    problem = Problem.draw(sizes, 128, 128, device)
    quiet = problem.run(recipe=recipe)
    problem.x[32:65] *= 1e4
    problem.grad[32:65] *= 1e4
    out, dx, dw = assert_near_float64(problem, recipe)
    assert_same_bits(dw[[0, 1, 3, 4]], quiet[2][[0, 1, 3, 4]])
    for loud, calm in ((out, quiet[0]), (dx, quiet[1])):
        assert_same_bits(torch.cat([loud[:32], loud[65:]]), torch.cat([calm[:32], calm[65:]]))


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "inputs", "outputs"), [([128, 256], 3072, 192), ([16] * 128, 4096, 768)])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        *(
            pytest.param("hopper", tiles.HopperTiles(*c), marks=pytest.mark.hopper)
            for c in [(2, 1), (3, 5), (4, 16)]
        ),
        *(("triton", tiles.portable_tiles(arch)) for arch in (80, 90)),
    ],
    ids=str,
)
def test_awkward_tile_counts_under_every_config(
    recipe, name, config, sizes, inputs, outputs, device, monkeypatch, dirty_memory
):
    monkeypatch.setattr(tiles, "hopper_tiles" if name == "hopper" else "portable_tiles", lambda *_: config)
    with ng.backend(name):
        assert_near_float64(Problem.draw(sizes, inputs, outputs, device), recipe)


@pytest.mark.parametrize("inputs", [384, 200])
def test_each_scale_block_along_k_keeps_its_own_scale(recipe, inputs, backend, device):
    # NVFP4's block scales span only 2^18, so it gets a narrower spread.
    loud = 30 if recipe == "nvfp4" else 1000
    problem = Problem.draw([70], inputs, 48, device)
    scales = torch.tensor([1, loud, 1 / loud], device=device).repeat_interleave(128)[:inputs]
    # The weights undo the scales, so that every block matters equally to the output.
    problem.x.mul_(scales)
    problem.w.div_(scales[:, None])
    assert_near_float64(problem, recipe)


@pytest.mark.large
def test_a_long_sum_loses_no_bits(recipe, backend, device):
    size = 512 if device.type == "cuda" else 128
    x = torch.full((size, 8192), 1 / 32, dtype=torch.bfloat16, device=device)
    w = torch.full((1, 8192, size), 3.0, dtype=torch.bfloat16, device=device)
    assert (ng.grouped_mm(x, w, ends_of([size], device), recipe=recipe) == 768).all()
    # The same sum as a weight gradient, where it runs over the tokens.
    problem = Problem(x.T.contiguous(), w[:, :size], ends_of([8192], device), w[0], None)
    assert (problem.run(recipe=recipe)[2] == 768).all()


@pytest.mark.parametrize("w_dtype", [torch.bfloat16, torch.float32])
def test_autocast_casts_as_a_linear_layer_does(recipe, w_dtype, backend, device):
    problem = Problem.draw([2, 2], 64, 128, device, bias=True, transposed=False, dtype=torch.float32)
    problem = problem._replace(w=problem.w.to(w_dtype))
    with torch.autocast(device.type, torch.bfloat16):
        results = problem.run(recipe=recipe)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, w_dtype, torch.float32]
    by_hand = Problem(*(t.bfloat16() if t.is_floating_point() else t for t in problem)).run(recipe=recipe)
    for got, want in zip(results, by_hand, strict=True):
        assert_same_bits(got.bfloat16(), want)


@pytest.mark.replayed
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ends", "clamped"),
    [
        ([200, 100, 290], [200, 200, 290]),
        ([-7, 150, 9999], [0, 150, 300]),
        ([2**31 - 1, -(2**31), 5], [300] * 3),
    ],
)
def test_bad_offsets_on_a_gpu_are_clamped(recipe, ends, clamped, backend, device):
    problem = Problem.draw([100] * 3, 144, 80, device, bias=True)
    bad, good = (problem._replace(offs=problem.offs.new_tensor(values)) for values in (ends, clamped))
    for got, want in zip(bad.run(recipe=recipe), good.run(recipe=recipe), strict=True):
        assert_same_bits(got, want)
