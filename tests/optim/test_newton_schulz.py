import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz

import narrowgauge as ng
from narrowgauge.core.backend import choose_backend
from narrowgauge.optim import batching, coefficients, heuristics, newton_schulz
from narrowgauge.train.settings import Flags
from narrowgauge.train.trainer import Trainer
from support.compare import assert_near, assert_same_bits
from support.problems import gaussian

FIVE_SIMPLE_STEPS = [coefficients.SIMPLE] * 5


@pytest.fixture(params=["plain", "small", "standard", "gram"])
def path(request, monkeypatch):
    """Takes one path whatever the shape."""

    def choose_config(matrices, rows, columns, steps, backend, use_syrk):
        small = request.param == "small" and backend != "reference"
        runs = heuristics.gram_runs(steps) if request.param == "gram" else ()
        return heuristics.IterationConfig(steps, backend, request.param != "plain", small, runs)

    monkeypatch.setattr(heuristics, "choose_config", choose_config)
    return request.param


def iterate(x, steps, dtype):
    """In bfloat16, this rounds where torch's does."""
    if x.shape[-2] > x.shape[-1]:
        return iterate(x.mT, steps, dtype).mT

    def rounded(tensor):
        return tensor.to(dtype).double()

    x = rounded(rounded(x) / rounded(rounded(x).norm(dim=(-2, -1), keepdim=True)))
    for a, b, c in steps:
        gram = rounded(x @ x.mT)
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x


def assert_as_near_float64_as_torch(x):
    exact = iterate(x, FIVE_SIMPLE_STEPS, torch.float64)
    torchs = _zeropower_via_newtonschulz(x.clone(), coefficients.SIMPLE, 5, 1e-7)
    assert_near(newton_schulz(x), exact, 1.5 * ((torchs - exact).norm() / exact.norm()).item())


def draw(kind, rows, columns, device):
    x = gaussian(rows, columns, device=device, dtype=torch.float32)
    if kind == "low rank":
        return x[:, :4] @ x[:4]
    if kind == "ill-conditioned":
        left, values, right = torch.linalg.svd(x, full_matrices=False)
        return left * torch.logspace(0, -6, len(values), device=device) @ right
    return x


@pytest.mark.any_kernel
@pytest.mark.parametrize("kind", ["gaussian", "low rank", "ill-conditioned"])
def test_every_path_is_as_near_float64_as_torch(kind, path, backend, device):
    assert_as_near_float64_as_torch(draw(kind, 60, 150, device))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gaussian", "low rank", "ill-conditioned"])
@pytest.mark.parametrize("shape", [(1024, 1024), (2100, 2100), (4000, 2048)])
def test_large_matrices_are_as_near_float64_as_torch(shape, kind, device):
    assert_as_near_float64_as_torch(draw(kind, *shape, device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 2048), (40, 400, 528), (5, 768, 2048)])
def test_replayed_calls_give_the_first_ones_bits_and_leave_the_input_alone(shape, device):
    x = gaussian(*shape, device=device)
    before, first = x.clone(), newton_schulz(x)
    assert_near(first, iterate(x, FIVE_SIMPLE_STEPS, torch.float64), 0.02)
    for _ in range(4):
        assert_same_bits(newton_schulz(x.clone()), first)
    assert_same_bits(x, before)


@pytest.fixture(scope="module")
def real_gradients():
    trainer = Trainer(Flags(preset="tiny", recipe="bf16").with_defaults(on_gpu=False), torch.device("cpu"))
    with open(__file__, "rb") as file:
        text = torch.tensor(list(file.read(4 * 65)))
    gradients = {}
    for name, weight in trainer._model.named_parameters():
        weight.register_hook(
            lambda grad, name=name: gradients.__setitem__(name.split(".", 2)[-1], grad.clone())
        )
    for step in range(30):
        trainer.step(step, text.roll(7 * step).view(4, 65))
    experts = gradients["1.mlp.experts.gate_up_proj"]
    return [gradients["0.self_attn.k_proj.weight"], experts[experts.norm(dim=(1, 2)).argmax()]]


@pytest.mark.xdist_group("real gradients")
def test_real_gradients_are_as_near_float64_as_torch(real_gradients, path, device):
    for gradient in real_gradients:
        assert_as_near_float64_as_torch(gradient.to(device))


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        *((name, 4 if name == "aol" else 5) for name in coefficients.NAMES),
        ("deepseekv4", 10),
        ("polar_express", 9),
        ((1.5, -0.5, 0), 7),
    ],
)
def test_every_set_of_coefficients(given, steps, path, device):
    x, triples = draw("gaussian", 96, 256, device), coefficients.for_each_step(given, steps)
    exact = iterate(x, triples, torch.float64)
    tolerance = 1.5 * ((iterate(x, triples, torch.bfloat16) - exact).norm() / exact.norm()).item()
    assert_near(newton_schulz(x, steps=steps, coefficients=given), exact, tolerance)
    # No mistyped coefficient would bring every singular value near 1.
    values = torch.linalg.svdvals(exact)
    assert 0.6 < values.min() < values.max() < 1.35


@pytest.mark.parametrize("name", coefficients.NAMES)
def test_no_set_diverges_on_the_rank_one_gradient_of_a_single_token(name, path, device):
    left, right = (
        gaussian(60, *shape, device=device, seed=i).float() for i, shape in enumerate([(48, 1), (1, 96)])
    )
    left[0], right[0] = 1, 1
    assert torch.linalg.matrix_norm(newton_schulz(left @ right, coefficients=name), 2).max() < 1.6


def test_sets_cycle_or_repeat_their_last_triple():
    aol, cans, own = (
        coefficients.for_each_step(given, 7) for given in ("aol", "cans", [(1, 2, 3), [4, 5, 6]])
    )
    assert aol[4:] == aol[:3]
    assert cans[4] == cans[6] != cans[3]
    assert own[5:] == ((4, 5, 6), (1, 2, 3))
    assert coefficients.for_each_step("deepseekv4", 11)[7:] == (coefficients.SIMPLE, *[(2, -1.5, 0.5)] * 3)


@pytest.mark.any_kernel
@pytest.mark.parametrize("shape", [(4, 100), (1, 64), (63, 65), (130, 7), (2, 1, 20, 9)])
def test_any_shape_and_strides(shape, backend, device):
    x = gaussian(*shape[:-2], shape[-1], 2 * shape[-2], device=device)[..., ::2].mT
    before, got = x.clone(), newton_schulz(x)
    assert (got.dtype, got.is_contiguous()) == (x.dtype, True)
    assert_near(got, iterate(x, FIVE_SIMPLE_STEPS, torch.float64), 0.05)
    assert_same_bits(x, before)


@pytest.mark.any_kernel
def test_dense_bfloat16_is_read_where_it_lies(path, backend, device):
    x = gaussian(2, 16, 48, device=device)
    before = x.clone()
    assert_near(newton_schulz(x), newton_schulz(x.float()), 3e-3)
    assert_same_bits(x, before)


def test_only_a_dense_result_is_offered_to_the_last_product(device, monkeypatch):
    x, offered, run = gaussian(2, 16, 48, device=device), [], batching.iterate
    monkeypatch.setattr(
        batching, "iterate", lambda *args, **options: offered.append(options["out"]) or run(*args, **options)
    )
    assert_same_bits(newton_schulz(x.mT).mT, newton_schulz(x))
    assert offered[0] is None
    assert offered[1].is_contiguous()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4)])
def test_any_size_may_be_zero(shape, device):
    assert newton_schulz(torch.ones(shape, device=device)).shape == shape


@pytest.mark.any_kernel
def test_scale_does_not_matter_but_zero_and_nan_stay_in_their_matrix(path, backend, device):
    x = draw("gaussian", 20, 50, device)
    scales = torch.tensor([1, 2**-100, 2**100, 0, torch.nan], device=device)
    usual, tiny, huge, zero, nan = newton_schulz(x * scales[:, None, None])
    assert_same_bits(tiny, usual)
    assert_same_bits(huge, usual)
    assert not zero.any()
    assert nan.isnan().all()


def test_a_gradient_of_norm_1e_minus_10_gets_a_full_sized_result(device):
    side = 2048 if device.type == "cuda" else 128
    x = draw("gaussian", side, side, device)
    assert newton_schulz(x / x.norm() * 1e-10).norm().item() == pytest.approx(
        newton_schulz(x).norm().item(), rel=0.01
    )
    assert newton_schulz(x.double() * 1e-200).norm().item() > 0.7 * side**0.5


@pytest.mark.parametrize(
    ("shape", "use_syrk", "custom_update", "runs"),
    [
        ((1, 1024, 1024), True, True, ()),
        ((1, 8192, 8192), True, True, ()),
        ((1, 2048, 7168), True, False, (2, 3)),
        ((64, 768, 2048), True, False, (2, 3)),
        ((1, 16, 100_000), False, False, ()),
    ],
)
def test_the_path_follows_the_shape(shape, use_syrk, custom_update, runs):
    config = heuristics.choose_config(*shape, tuple(FIVE_SIMPLE_STEPS), "hopper", None)
    assert config[2:] == (use_syrk, custom_update, runs)
    assert not heuristics.choose_config(*shape, tuple(FIVE_SIMPLE_STEPS), "hopper", False).use_syrk


@pytest.mark.parametrize(("a", "runs"), [(3, (2, 3, 2)), (6, (2, 2, 2, 1)), (10, ()), (100, ())])
def test_steeper_steps_restart_sooner(a, runs):
    assert heuristics.gram_runs([(a, -1, 0)] * 7) == runs


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(600, 768, 2048), (600, 768, 768), (3000, 64, 4000)])
def test_the_workspace_is_capped(shape, device):
    x = gaussian(*shape, device=device)
    newton_schulz(x)
    torch.cuda.reset_peak_memory_stats()
    result = newton_schulz(x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**30
    assert_near(result[-1], iterate(x[-1], FIVE_SIMPLE_STEPS, torch.float64), 0.05)


def test_it_compiles_and_ignores_autocast(path, device):
    x = draw("gaussian", 20, 50, device)
    with torch.autocast(device.type, torch.bfloat16):
        got = torch.compile(newton_schulz, fullgraph=True, backend="aot_eager")(x.requires_grad_())
        assert_same_bits(got, newton_schulz(x))
    assert_same_bits(got, newton_schulz(x))
    assert not got.requires_grad


def test_opcheck(device):
    arguments = (draw("gaussian", 20, 50, device)[None], [*coefficients.SIMPLE], choose_backend(device), None)
    torch.library.opcheck(torch.ops.narrowgauge.newton_schulz, arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, r"x must have shape \(..., M, N\); got \(4,\)"),
        ({"x": torch.ones(4, 4).int()}, TypeError, "x must be torch.bfloat16 or .*; got torch.int32"),
        ({"steps": 100}, ValueError, "from 0 to 99; got 100"),
        ({"coefficients": "fast"}, ValueError, "'simple', 'quintic', .*; got 'fast'"),
        ({"coefficients": "cubic5", "steps": 6}, ValueError, "'cubic5' needs exactly 5 steps; got 6"),
        ({"coefficients": [(1, 2, 3), (1, 2)]}, ValueError, r"sequence of those triples; got \(1, 2\)"),
        ({"coefficients": []}, ValueError, r"sequence of those triples; got \[\]"),
        ({"coefficients": (1, 2, "3")}, TypeError, "a coefficient must be a number; got str"),
        ({"use_syrk": True}, ValueError, "needs our kernels, but cpu is not an NVIDIA GPU"),
        ({"use_syrk": "auto"}, TypeError, "True, False or None; got 'auto'"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(options, error, message):
    with pytest.raises(error, match=message):
        ng.optim.newton_schulz(**{"x": torch.ones(4, 4)} | options)
