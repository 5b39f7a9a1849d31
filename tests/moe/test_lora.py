"""Adapters, against a float64 layer whose weights they were merged into."""

import pytest
import torch

import narrowgauge as ng
from support.compare import assert_all_near, assert_all_same
from support.layers import TOLERANCE, Layer, loop_over_experts
from support.problems import gaussian

SHAPES = {"gate": ((5, 48), (32, 5)), "up": ((3, 48), (32, 3)), "down": ((8, 32), (48, 8))}


def draw_adapters(shared, device, names=SHAPES):
    """`shared` says for A and for B whether all four experts have one."""
    return {
        name: tuple(
            (gaussian(*(() if is_shared else (4,)), *shape, device=device, seed=seed) / 4).requires_grad_()
            for shape, is_shared in zip(SHAPES[name], shared, strict=True)
        )
        for seed, name in enumerate(names)
    }


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("shared", "names"), [((False, False), SHAPES), ((True, False), ["up"]), ((False, True), ["down"])]
)
def test_the_output_and_gradients_are_those_of_merged_weights(recipe, shared, names, device):
    x, ids, weights, gate_up, down, grad = Layer.draw(90, 48, 32, 4, 2, device)
    ids[ids == 2] = -1
    lora = draw_adapters(shared, device, names)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *(t for pair in lora.values() for t in pair)]
    out = ng.moe.experts(x, ids, weights, gate_up, down, recipe=recipe, lora=lora, lora_scale=0.5)

    base = zip(SHAPES, (*gate_up.double().chunk(2, dim=1), down.double()), strict=True)
    gate, up, merged_down = (
        weight + 0.5 * lora[name][1].double() @ lora[name][0].double() if name in lora else weight
        for name, weight in base
    )
    exact = loop_over_experts(x.double(), ids, weights.double(), torch.cat([gate, up], 1), merged_down)
    got, want = ([y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))] for y in (out, exact))
    assert_all_near(got, want, TOLERANCE[recipe])


def test_a_modules_adapters_start_without_effect_and_learn(device):
    layer = ng.moe.MoE(48, 32, 4, 2, recipe="nvfp4", lora_rank=4, share_lora=True, device=device)
    plain = ng.moe.MoE(48, 32, 4, 2, recipe="nvfp4", device=device)
    plain.load_state_dict(layer.state_dict(), strict=False)
    x = gaussian(20, 48, device=device, dtype=torch.float32)
    # In float32, values between the GEMMs are rounded to bfloat16 only where nothing is added to them.
    with torch.autocast(device.type, torch.bfloat16):
        assert_all_same([out := layer(x)], [plain(x)])
    out.sum().backward()
    assert (layer.gate_lora_a.shape, layer.gate_lora_b.shape) == ((4, 48), (4, 32, 4))
    assert all(weight.grad.any() for name, weight in layer.named_parameters() if name.endswith("lora_b"))


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_factors_need_not_be_in_autocasts_dtype(dtypes, device):
    layer = ng.moe.MoE(48, 32, 4, 2, lora_rank=4, dtype=dtypes[0], device=device)
    with torch.autocast(device.type, dtypes[1]):
        layer(gaussian(20, 48, device=device, dtype=torch.float32)).float().sum().backward()
    assert layer.gate_lora_b.grad.any()


def test_an_adapter_before_a_function_without_a_gate(device):
    x, ids, weights, gate_up, down, _ = Layer.draw(20, 48, 32, 4, 2, device)
    options = {"lora": draw_adapters((False, False), device, ["up"]), "recipe": "bf16"}
    own, known = (
        ng.moe.experts(x, ids, weights, gate_up[:, :32], down, activation=activation, **options)
        for activation in (torch.relu, ng.moe.Activation("relu", gated=False))
    )
    assert_all_near([own], [known], TOLERANCE["bf16"])
    with pytest.raises(ValueError, match="need a gate_up with I=32 or 2I outputs; got 48"):
        ng.moe.experts(x, ids, weights, gate_up[:, :48], down, activation=torch.relu, **options)


def test_bad_adapters_are_named(device):
    layer, (a, b) = Layer.draw(4, 48, 32, 4, 2, device), draw_adapters((False, True), device)["gate"]
    for lora, error, words in [
        ([a, b], TypeError, "lora must map projections"),
        ({"w1": (a, b)}, ValueError, "must be one of 'gate', 'up', 'down', 'gate_up'"),
        ({"gate_up": (a, b)}, ValueError, r"B of lora\['gate_up'\] must have shape \(2I=64, r=5\)"),
        ({"gate": a}, TypeError, r"must be an \(A, B\) pair"),
        ({"gate": (a[:3], b)}, ValueError, r"A of lora\['gate'\] must have shape \(E=4, r, H=48\)"),
        (
            {"gate": (a, b.mT)},
            ValueError,
            r"B of lora\['gate'\] must have shape \(I=32, r=5\); got \(5, 32\)",
        ),
    ]:
        with pytest.raises(error, match=words):
            ng.moe.experts(*layer[:5], lora=lora)
