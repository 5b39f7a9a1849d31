"""Every family's activation, biases and layout, on the fused path; and Python between the same GEMMs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.moe import activations
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.families import FAMILIES, FUSED, Activation, Experts
from support.layers import TOLERANCE, Layer
from support.ops import opcheck_calls
from support.problems import gaussian

CPU = torch.device("cpu")
TRUTHS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def assert_near_float64(results, layer, name, recipe):
    """A clamp's slope jumps, so a rounding that crosses it changes that element's whole gradient."""
    wanted = layer.exact(name)
    is_clamped = getattr(FAMILIES[name].activation, "limit", None) is not None
    for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
        behind_clamp = is_clamped and index in (1, 3, 5)
        assert_near(got, want, TOLERANCE[recipe] ** 0.5 * 0.7 if behind_clamp else TOLERANCE[recipe])


# The exact GELU is a series that is as good as the kernels' float32.
AS_FLOAT32 = {"atol": 1e-6, "rtol": 1e-6}


@pytest.mark.parametrize("name", activations.FUNCTIONS)
def test_each_function_and_its_slope_are_torchs(name):
    x = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e4, 1e4])]).double().requires_grad_()
    value, slope = activations.FUNCTIONS[name](x.detach(), 1.0)
    bounds = AS_FLOAT32 if name == "gelu" else {}
    torch.testing.assert_close(value, TRUTHS[name](x), **bounds)
    torch.testing.assert_close(slope.double(), torch.autograd.grad(TRUTHS[name](x).sum(), x)[0], **bounds)
    assert activations.FUNCTIONS[name](torch.tensor(torch.nan), 1.0)[0].isnan()


@pytest.mark.parametrize("name", FUSED)
def test_calling_an_activation_gives_the_familys_formula(name):
    x = 2 * gaussian(9, 16, device=CPU).double()
    bounds = AS_FLOAT32 if FUSED[name].activation.function == "gelu" else {}
    torch.testing.assert_close(FUSED[name].activation(x), FUSED[name].truth(x), **bounds)


@pytest.mark.any_kernel
@pytest.mark.parametrize("name", FUSED)
def test_the_kernels_compute_each_familys_gradients_to_a_rounding(name, backend, device):
    """With weights of one for each column, no GEMM rounds, so every clamp falls as it does in float64."""
    layer, family = Experts.draw(name, 40, 32 * FUSED[name].fold, 32, 1, 1, device), FUSED[name]
    size = layer.x.shape[1]
    identity = torch.eye(size, device=device, dtype=torch.bfloat16)[None]
    layer = layer._replace(
        x=2 * layer.x, gate_up=identity, down=identity[:, :, :32], gate_up_bias=0 * layer.gate_up_bias
    )
    assert family.fold * 32 == size
    assert_all_near(layer.run(name, recipe="bf16"), layer.exact(name), 0.005)


@pytest.mark.replayed
@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("name", FUSED)
def test_every_family_is_fused_and_near_float64(name, recipe, backend, device, launches):
    # 128 divides neither width, and 2I is an odd number of K-blocks.
    layer = Experts.draw(name, 90, 144, 176, 2, 2, device)
    results = layer.run(name, recipe=recipe)
    assert_near_float64(results, layer, name, recipe)
    assert (results[3].stride(), results[4].stride()) == (layer.gate_up.stride(), layer.down.stride())
    if backend != "reference":
        assert "clear_unused_rows" not in launches
        assert ("hopper_activation_backward_cast" in launches) == (backend == "hopper" and recipe == "fp8")
        with ng.backend("reference"):
            assert_all_near(results, layer.run(name, recipe=recipe), TOLERANCE[recipe] / 3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 320])
@pytest.mark.parametrize("name", FUSED)
def test_many_tiles_of_each_family(name, width, backend, device):
    layer = Experts.draw(name, 700, 576, width, 5, 3, device)
    assert_near_float64(layer.run(name), layer, name, "fp8")


@pytest.mark.parametrize(("recipe", "exact"), [("mxfp8", False), ("mxfp8", True), ("nvfp4", False)])
@pytest.mark.parametrize("name", ["biased", "gpt-oss"])
def test_so_it_is_in_the_microscaled_recipes(name, recipe, exact, backend, device):
    layer = Experts.draw(name, 60, 144, 48, 2, 2, device)
    assert_near_float64(layer.run(name, recipe=recipe, exact=exact), layer, name, recipe)


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("name", ["python", "normed"])
def test_python_runs_between_the_same_gemms(name, recipe, backend, device):
    layer = Experts.draw(name, 60, 144, 48, 2, 2, device)
    assert_near_float64(layer.run(name, recipe=recipe), layer, name, recipe)


@given(
    name=st.sampled_from(list(FAMILIES)),
    tokens=st.integers(0, 40),
    hidden=st.integers(8, 40),
    width=st.integers(8, 40),
    experts=st.integers(1, 3),
)
def test_any_sizes(name, tokens, hidden, width, experts, device):
    layer = Experts.draw(name, tokens, hidden, width, experts, 2, device)
    results = layer.run(name, recipe="bf16")
    assert_near(results[0], layer.exact(name)[0], 2 * TOLERANCE["bf16"])
    with ng.backend("reference"):
        assert_all_near(results, layer.run(name, recipe="bf16"), TOLERANCE["bf16"])


@pytest.mark.parametrize("name", ["biased", "gpt-oss"])
@pytest.mark.parametrize("frozen", [("gate_up", "down"), ("x", "gate_up_bias"), ("weights", "down_bias")])
def test_what_is_frozen_changes_no_other_gradient(name, frozen, backend, device):
    names = ("x", "weights", "gate_up", "down", "gate_up_bias", "down_bias")
    layer = Experts.draw(name, 20, 32, 48, 2, 2, device)
    own = {key: getattr(layer, key).detach().requires_grad_(key not in frozen) for key in names}
    x, weights, gate_up, down = (own[key] for key in names[:4])
    biases = {key: own[key] for key in names[4:]}
    ng.moe.experts(
        x, layer.ids, weights, gate_up, down, activation=FUSED[name].activation, **biases
    ).backward(layer.grad)
    for key, want in zip(names, layer.run(name)[1:], strict=True):
        assert own[key].grad is None if key in frozen else torch.equal(own[key].grad, want)


@pytest.mark.parametrize("name", ["deepseek", "gpt-oss"])
def test_a_width_that_128_does_not_divide_costs_no_copy(name, backend, device, launches):
    layer = Experts.draw(name, 20, 32, 48, 2, 2, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        layer.run(name)
    moves = {each.name for each in trace.events()} & {"aten::cat", "aten::clone", "aten::contiguous"}
    assert backend == "reference" or not moves


@pytest.mark.parametrize("name", ["gpt-oss", "python"])
def test_one_compiled_graph_gives_eagers_bits(name, device):
    torch.compiler.reset()
    layer = Experts.draw(name, 20, 32, 48, 2, 2, device)
    compiled = torch.compile(ng.moe.experts, fullgraph=True, backend="aot_eager")
    assert_all_same(layer.run(name, compiled), layer.run(name))


def test_opcheck(device):
    layer = Experts.draw("normed", 20, 32, 48, 2, 2, device)
    # opcheck would compare the rows that nothing fills.
    layer.ids.clamp_(min=0)
    assert opcheck_calls(lambda: layer.run("gpt-oss")) == ["sort_by_expert", "experts", "experts_backward"]
    assert {"dispatch", "activation", "activation_backward", "combine"} <= set(
        opcheck_calls(lambda: layer.run("normed"))
    )


@pytest.mark.parametrize("name", ["gpt-oss", "normed"])
@pytest.mark.parametrize("recipe", ["fp8", "bf16", "nvfp4"])
def test_hooks_may_hand_saved_tensors_back_in_any_layout(name, recipe, backend, device):
    def scatter(x):
        """Unaligned, with gaps, and its dimensions the other way round."""
        room = x.new_empty([2 * size + 1 for size in reversed(x.shape)]).permute(*reversed(range(x.dim())))
        return room[(slice(1, None, 2),) * x.dim()].copy_(x) if x.dim() else x

    layer = Experts.draw(name, 20, 32, 48, 2, 2, device)
    with torch.autograd.graph.saved_tensors_hooks(scatter, lambda x: x):
        results = layer.run(name, recipe=recipe)
    assert_all_near(results, layer.run(name, recipe=recipe), 1e-2 if name == "normed" else 1e-3)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "nvfp4", "bf16"])
def test_no_token_sees_a_later_one(recipe, backend, device):
    layer = Layer.draw(64, 32, 32, 2, 2, device)
    other = layer._replace(x=torch.cat([layer.x[:32], 37 * layer.x[32:].flip(0)]))
    with torch.no_grad():
        assert_same_bits(*(ng.moe.experts(*each[:5], recipe=recipe)[:32] for each in (layer, other)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"function": "tanh"}, ValueError, "'silu', 'gelu', 'gelu_tanh', 'relu', 'relu2'; got 'tanh'"),
        ({"limit": -1}, ValueError, "limit must be finite and at least 0"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"gated": 1}, TypeError, "gated must be True or False"),
        ({"function": "relu", "alpha": 2}, ValueError, 'only "silu" takes alpha'),
        ({"gated": False, "interleaved": True}, ValueError, "need gated=True"),
    ],
)
def test_a_bad_activation_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Activation(**options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, "must be one of 'silu'"),
        ({"activation": 3}, TypeError, "an ng.moe.Activation, a name or callable; got int"),
        ({"activation": Activation(gated=False)}, ValueError, r"gate_up must have shape \(E=2, I=8, H=16\)"),
        (
            {"activation": F.relu},
            ValueError,
            r"activation must return a tensor of shape \(12, 8\); got \(12, 16\)",
        ),
        ({"activation": Activation(interleaved=True), "pair": True}, ValueError, "must be one tensor"),
        ({"gate_up_bias": torch.ones(2, 8)}, ValueError, r"gate_up_bias must have shape \(E=2, 2I=16\)"),
        ({"down_bias": torch.ones(16)}, ValueError, r"down_bias must have shape \(E=2, H=16\); got \(16,\)"),
        ({"down_bias": torch.ones(2, 16).int()}, TypeError, "down_bias must be torch.bfloat16"),
        ({"post_expert_norm": lambda rows, ids: None}, ValueError, "post_expert_norm must return a tensor"),
    ],
)
def test_a_layer_that_does_not_fit_its_activation_or_biases_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Layer.draw(6, 16, 8, 2, 2, CPU).run(**options)
