"""What `moe.experts` computes, on every back end."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.layers import TOLERANCE, Layer

fused_recipes = pytest.mark.parametrize("recipe", ["bf16", "fp8"])
each_form = pytest.mark.parametrize("pair", [False, True], ids=["joined", "pair"])


@pytest.fixture
def layer(device):
    return Layer.draw(70, 144, 128, 2, 3, device)


@pytest.mark.replayed
@each_form
@pytest.mark.parametrize("recipe", TOLERANCE)
def test_every_recipe_is_near_float64(recipe, pair, backend, layer):
    assert_all_near(layer.run(recipe=recipe, pair=pair), layer.exact(), TOLERANCE[recipe])


def test_exact_mxfp8_is_near_float64_and_not_the_folded_path(layer):
    results = layer.run(recipe="mxfp8", exact=True)
    assert_all_near(results, layer.exact(), TOLERANCE["mxfp8"])
    assert not torch.equal(results[0], layer.run(recipe="mxfp8")[0])


def uncancelled_norm(layer):
    """Of the routing weights' gradients, for terms of random signs."""
    ones = torch.ones_like(layer.weights[:, :1])
    outputs = [layer._replace(ids=ids[:, None], weights=ones).exact()[0] for ids in layer.ids.T]
    return (torch.stack(outputs) * layer.grad).norm().item()


@pytest.mark.replayed
@pytest.mark.any_kernel
@fused_recipes
@given(
    tokens=st.integers(1, 150),
    hidden=st.integers(1, 12),
    width=st.integers(1, 12),
    experts=st.integers(1, 3),
    slots=st.integers(1, 3),
    pair=st.booleans(),
)
@example(tokens=1, hidden=5, width=2, experts=1, slots=1, pair=False)
@example(tokens=131, hidden=13, width=32, experts=2, slots=2, pair=False)
def test_ragged_layers_match_the_reference(
    recipe, tokens, hidden, width, experts, slots, pair, backend, device
):
    layer = Layer.draw(tokens + 8, 16 * hidden, 8 * width, experts, slots, device)
    layer.ids[::5, 0] = -1
    results = layer.run(recipe=recipe, pair=pair)
    with ng.backend("reference"):
        # A sum in another order moves a few values to the next narrow one.
        assert_all_near(results, layer.run(recipe=recipe, pair=pair), TOLERANCE[recipe] / 4)
    for index, (got, want) in enumerate(zip(results, layer.exact(), strict=True)):
        # A routing weight's gradient is a dot product. A few of those may cancel, and their errors do not.
        cancelled = max(1, uncancelled_norm(layer) / want.norm().item()) if index == 2 else 1
        assert_near(got, want, TOLERANCE[recipe] * max(1.5, 1 + 3 / got.numel() ** 0.5) * cancelled)


@pytest.mark.large
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8"])
@pytest.mark.parametrize("gradient_scale", [1, 2**-30])
def test_many_tiles_and_experts(recipe, gradient_scale, backend, device):
    layer = Layer.draw(700, *((640, 384) if device.type == "cuda" else (256, 128)), 12, 4, device)
    layer.grad.mul_(gradient_scale)
    assert_all_near(layer.run(recipe=recipe), layer.exact(), TOLERANCE[recipe])


@pytest.mark.replayed
@pytest.mark.any_kernel
@fused_recipes
def test_odd_sizes_and_any_strides(recipe, backend, device):
    layer = Layer.draw(37, 131, 23, 2, 2, device)
    columns_first = Layer(*(tensor.mT.contiguous().mT for tensor in layer))
    assert_all_near(columns_first.run(recipe=recipe), layer.exact(), 1.2 * TOLERANCE[recipe])
    broadcast = layer._replace(grad=layer.grad[:1].expand(37, -1), ids=layer.ids.int())
    assert_all_near(broadcast.run(recipe=recipe), broadcast.exact(), 1.2 * TOLERANCE[recipe])


@pytest.mark.any_kernel
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("empty", range(5), ids=["tokens", "hidden", "width", "experts", "slots"])
def test_any_size_may_be_zero(empty, recipe, backend, device):
    sizes = [5, 32, 16, 1, 2]
    sizes[empty] = 0
    layer = Layer.draw(*sizes, device)
    assert_all_near(layer.run(recipe=recipe), layer.exact(), 0)


@pytest.mark.replayed
@fused_recipes
def test_all_tokens_on_one_expert_leave_the_others_exact_zeros(recipe, backend, layer):
    layer.ids.fill_(1)
    results = layer.run(recipe=recipe)
    assert_all_near(results, layer.exact(), TOLERANCE[recipe])
    assert not results[3][0].any()
    assert not results[4][0].any()


@pytest.mark.replayed
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
def test_slots_without_an_expert_add_exact_zeros_whatever_they_hold(recipe, backend, layer):
    layer.ids[:5], layer.ids[5:10], layer.ids[::2, 1] = -1, 2, 2
    unrouted, want = (layer.ids == -1) | (layer.ids == 2), layer.exact()
    layer.x[:10] = layer.grad[:10] = layer.weights[unrouted] = torch.nan
    out, dx, dweights, *_ = results = layer.run(recipe=recipe)
    assert_all_near(results, want, TOLERANCE[recipe])
    assert not torch.cat([out[:10].flatten(), dx[:10].flatten(), dweights[unrouted]]).any()


@pytest.mark.replayed
@pytest.mark.gpu
@fused_recipes
def test_bad_ids_on_a_gpu_mean_no_expert(recipe, backend, layer):
    bad = layer.ids.new_tensor([-2, 3, 2**16, 2**32, -(2**63), 2**63 - 1])
    layer.ids[:6, 0] = -1
    want = layer.run(recipe=recipe)
    layer.ids[:6, 0] = bad
    assert_all_same(layer.run(recipe=recipe), want)


@pytest.mark.replayed
@fused_recipes
def test_a_nan_token_spoils_no_other_token_and_no_other_expert(recipe, backend, layer):
    layer.ids[3] = 0
    clean = layer.run(recipe=recipe)
    layer.x[3, 5] = torch.nan
    results = layer.run(recipe=recipe)
    for got, want in zip(results[:3], clean, strict=False):
        assert got[3].isnan().all()
        assert_same_bits(got[4:], want[4:])
    assert_all_same([result[1] for result in results[3:]], [result[1] for result in clean[3:]])


@fused_recipes
@pytest.mark.parametrize("wanted", [0, 2, 3, 4], ids=["x", "weights", "gate_up", "down"])
def test_one_gradient_alone_is_the_same(recipe, wanted, device, dirty_memory, layer):
    want = layer.run(recipe=recipe)[max(wanted, 1)]
    leaf = layer[wanted].requires_grad_()
    ng.moe.experts(*layer[:5], recipe=recipe).backward(layer.grad)
    assert_same_bits(leaf.grad, want)


@fused_recipes
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(recipe, dtype, device):
    layer = Layer.draw(70, 144, 128, 2, 3, device, dtype=dtype)
    results = layer.run(recipe=recipe)
    assert [result.dtype for result in results] == [dtype, dtype, torch.float32, dtype, dtype]
    assert_all_near(results, layer.exact(), TOLERANCE[recipe])


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
def test_autocast_reads_master_weights_as_if_they_were_bfloat16(recipe, device):
    layer = Layer.draw(70, 144, 128, 2, 3, device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        results = layer.run(recipe=recipe)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * 4
    narrow = layer._replace(
        x=layer.x.bfloat16(), gate_up=layer.gate_up.bfloat16(), down=layer.down.bfloat16()
    )
    assert_all_same(*([t.bfloat16() for t in ts] for ts in (results, narrow.run(recipe=recipe))))


@pytest.mark.hopper
def test_the_kernels_of_an_fp8_step(layer, launches):
    layer.run()
    cast, gemm, total = "hopper_fp8_cast", "hopper_fp8_gemm", "sum_token_rows"
    assert launches == [
        *("count_slots", "accumulate_counts", "order_slots", "plan_row_blocks", "move_weights"),
        *(cast, cast, "gather_token_blocks", "hopper_gated_gemm", cast, gemm, total),
        *(cast, gemm, "hopper_activation_backward_cast"),
        *(gemm, gemm, total, cast, gemm, "add_weight_terms", "move_weights"),
    ]


GOOD = Layer.draw(4, 16, 8, 2, 3, torch.device("cpu"))
X, IDS, WEIGHTS, GATE_UP, DOWN, _ = GOOD


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[None]}, ValueError, r"x must have shape \(T, H\); got \(1, 4, 16\)"),
        ({"x": X.float()}, TypeError, "like x outside autocast, must be torch.float32; got torch.bfloat16"),
        ({"ids": IDS.float()}, TypeError, "expert_ids must be torch.int32 or torch.int64; got torch.float32"),
        ({"ids": IDS[:3]}, ValueError, r"expert_ids must have shape \(T=4, k\); got \(3, 3\)"),
        ({"ids": IDS.to("meta")}, ValueError, "expert_ids must be on cpu.*; got meta"),
        ({"ids": IDS * 0 + 3}, ValueError, "from 0 to 1, or -1 or 2 for no expert; got 3"),
        ({"ids": IDS * 0 - 2}, ValueError, "for no expert; got -2"),
        ({"weights": WEIGHTS.T}, ValueError, r"expert_weights must have shape \(T=4, k=3\); got \(3, 4\)"),
        ({"gate_up": GATE_UP[:, :8].mT}, ValueError, r"shape \(E=2, 2I=16, H=16\); got \(2, 16, 8\)"),
        ({"gate_up": (GATE_UP, GATE_UP)}, ValueError, r"gate must have shape \(E=2, I=8, H=16\); got"),
        ({"gate_up": [GATE_UP]}, ValueError, r"a \(gate, up\) pair; got a sequence of 1"),
        ({"gate_up": GATE_UP.float()}, TypeError, "gate_up, like down, must be torch.bfloat16"),
        ({"down": DOWN.mT}, ValueError, r"down must have shape \(E, H=16, I\); got \(2, 8, 16\)"),
        ({"down": None}, TypeError, "down must be a tensor; got NoneType"),
        (
            {"ids": IDS[:, :1].expand(-1, 2**28), "weights": WEIGHTS[:, :1].expand(-1, 2**28)},
            ValueError,
            r"T \* k \+ 128 \* E must be at most 1073741824",
        ),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(change, error, message):
    with pytest.raises(error, match=message):
        ng.moe.experts(*GOOD._replace(**change)[:5])
