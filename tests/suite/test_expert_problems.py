"""The problems about experts and FP8 blocks. The judge's tests hold each solution against its reference."""

import pytest
import torch
from torch.nn.functional import linear, silu

from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.ranks import own_device, worlds
from support.suite import call, drawn, recorded

RECORDED = [
    "19_blocked_fp8_quantize",
    "20_blocked_fp8_dequantize",
    "20_blocked_fp8_dequantize__quantized",
    "24_load_balancing_loss_fn",
    "24_load_balancing_loss_fn__masked",
    "26_moe_token_preprocess",
    "31_fused_moe_fwd",
    "49_moe_ep_balanced",
    "49_moe_ep_balanced__top1",
    "51_moe_ep_narrow",
]


def probabilities(x, weight, bias):
    return linear(x.double(), weight.double(), bias.double()).softmax(1)


def layer_by_token(arguments, expert, capacity=None):
    """One rank's output in float64. `expert(e, x)` is expert e's output for one token."""
    x, (experts, top_k) = arguments[0].double(), arguments[6:8]
    out, taken = torch.zeros_like(x), [0] * experts
    for token, row in enumerate(probabilities(*arguments[:3])):
        for e in row.topk(top_k).indices.tolist():
            taken[e] += 1
            if capacity is None or taken[e] <= capacity:
                out[token] += row[e] * expert(e, x[token])
    return out


def mlp_of(arguments, x):
    def project(layer, x):
        return layer.weight.double() @ x + layer.bias.double()

    gate, up, down = arguments[3:6]
    return project(down, silu(project(gate, x)) * project(up, x))


def assert_both_give(world, number, inputs, wanted):
    for which in ("reference", "solution"):
        assert_all_near(world.run(call, inputs, number=number, which=which), wanted, 0.02)


@worlds(kernels=(2,))
@pytest.mark.parametrize("which", ["reference", "solution"])
@pytest.mark.parametrize("name", RECORDED)
def test_they_match_the_recorded_outputs(world, name, which):
    (arguments, outputs), number = recorded(name), int(name.partition("_")[0])
    results = world.run(call, arguments, number=number, which=which)
    for result, wanted in zip(results, outputs, strict=True):
        got = result if isinstance(result, tuple) else (result,)
        assert [part.dtype for part in got] == [part.dtype for part in wanted]
        if number in (19, 20, 26):
            assert_all_same(got, wanted)
        else:
            assert_all_near(got, wanted, 0.01)


@worlds(distributed=(2,))
def test_lora_gradients_are_autograds(world):
    inputs = drawn(30, 2)
    rank, hidden = inputs[0][5].shape[2], inputs[0][0].shape[1]
    gate_a, up_a, down_b = shared = [
        torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((rank, hidden), (rank, hidden), (hidden, rank))
    ]
    for *tensors, offs, _ in inputs:
        x, grad_gate, grad_up, activations, grad_out, gate_b, up_b, down_a = (t.double() for t in tensors)
        assert offs[-1] < len(x)
        assert 0 in offs.diff()
        for e, rows in enumerate(torch.arange(len(x)).tensor_split(offs.tolist())[:-1]):
            (x[rows] @ (gate_b[e] @ gate_a).T).backward(grad_gate[rows])
            (x[rows] @ (up_b[e] @ up_a).T).backward(grad_up[rows])
            (activations[rows] @ (down_b @ down_a[e]).T).backward(grad_out[rows])
    for which in ("reference", "solution"):
        for gradients in world.run(call, inputs, number=30, which=which):
            assert_all_near(gradients, [factor.grad for factor in shared], 0.01)


@worlds(kernels=(2,), distributed=(4,))
def test_a_full_expert_drops_its_last_tokens(world):
    inputs = drawn(49, world.size)

    def outputs(capacity):
        return [layer_by_token(own, lambda e, x: mlp_of(inputs[e], x), capacity) for own in inputs]

    wanted = outputs(inputs[0][9])
    for some, every in zip(wanted, outputs(None), strict=True):
        assert (some - every).norm() > 0.1 * every.norm()
    assert_both_give(world, 49, inputs, wanted)


@worlds(kernels=(2,))
@pytest.mark.parametrize("number", [31, 49, 50])
def test_a_layer_may_have_no_tokens(world, number):
    inputs = [(x[:0], *rest) for x, *rest in drawn(number, world.size)]
    assert_both_give(world, number, inputs, [x for x, *_ in inputs])


@worlds(distributed=(2,))
def test_each_local_expert_has_its_own_weights(world):
    inputs = drawn(50, 2)
    gate, up, down = (torch.cat([own[index] for own in inputs]).double() for index in (3, 4, 5))
    wanted = [layer_by_token(own, lambda e, x: down[e] @ (silu(gate[e] @ x) * (up[e] @ x))) for own in inputs]
    assert_both_give(world, 50, inputs, wanted)


@worlds(distributed=(4,))
def test_tokens_stay_within_their_team(world):
    inputs = drawn(51, 4)
    wanted = [
        layer_by_token(own, lambda e, x, team=team: mlp_of(team[e], x))
        for team in (inputs[:2], inputs[2:])
        for own in team
    ]
    assert_both_give(world, 51, inputs, wanted)


@pytest.mark.parametrize("number", [31, 49, 50, 51])
def test_no_choice_of_experts_is_close(number):
    for seed in range(5):
        for arguments in drawn(number, 4, seed):
            logits, top_k = probabilities(*arguments[:3]).log().sort(descending=True).values, arguments[7]
            assert (logits[:, top_k - 1] - logits[:, top_k]).min() > 0.4


def test_no_element_to_cast_is_near_a_tie():
    for x, block_size in drawn(19, 8):
        blocks = x.double().view(-1, block_size)
        scaled = blocks * 448 / blocks.abs().amax(1, keepdim=True).clamp(min=1e-30)
        assert_same_bits(*((scaled * nudge).to(torch.float8_e4m3fn) for nudge in (1 - 4e-6, 1 + 4e-6)))


@pytest.mark.parametrize(("dtype", "experts", "top_k"), [(torch.float32, 5, 5), (torch.float16, 37, 3)])
def test_loads_are_summed_for_any_sizes(dtype, experts, top_k):
    from narrowgauge.suite.solutions._expert_loads import sum_loads

    # Few values, so most choices are ties.
    logits = torch.randint(-3, 2, (3, 101, experts), device=own_device()).to(dtype)
    mask = torch.rand(101, device=own_device()) < 0.7
    counted = logits[:, mask].flatten(0, 1).double()
    logits[:, ~mask] = torch.nan
    chosen, probability = sum_loads(logits.flatten(0, 1), top_k, mask)
    ids = counted.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    assert_same_bits(chosen, ids.flatten().bincount(minlength=experts).float())
    assert_near(probability, counted.softmax(1).sum(0), 1e-5)


def test_slots_are_counted_across_tiles():
    from narrowgauge.suite.solutions._expert_rows import assign_rows

    logits = torch.randn(2100, 3, device=own_device()) + torch.tensor([1, 0, -1], device=own_device())
    slots = assign_rows(logits, 2, 1200)
    for expert in range(3):
        kept = (logits.argmin(1) != expert).nonzero().flatten()[:1200]
        places = expert * 1200 + torch.arange(len(kept), device=kept.device)
        assert_same_bits(slots.of_token[:, expert], kept.new_full((2100,), -1).index_put((kept,), places))
        assert_same_bits(slots.tokens[places], kept)
        assert_near(slots.weights[places], logits.softmax(1)[kept, expert], 1e-5)


@worlds(kernels=(2,))
def test_blocks_may_have_any_size(world):
    inputs = [(torch.randn(6, 120).bfloat16(), 24) for _ in range(2)]
    (codes, scales), _ = world.run(call, inputs, number=19, which="solution")
    halves = [
        (codes[rows].view(2, 3, 120), scales[rows].view(2, -1), 24) for rows in (slice(6), slice(6, 12))
    ]
    for rank, got in enumerate(world.run(call, halves, number=20, which="solution")):
        assert_near(got, torch.stack([x.view(2, 3, 120)[rank] for x, _ in inputs]), 0.04)
