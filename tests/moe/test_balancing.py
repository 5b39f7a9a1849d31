import functools

import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from narrowgauge.moe import load_balancing_loss
from support import golden
from support.compare import assert_all_near
from support.problems import gaussian

MASK = torch.arange(20) < torch.tensor([[20], [7], [0]])


def with_gradients(loss, layers, *arguments):
    layers = tuple(layer.detach().requires_grad_() for layer in layers)
    value = loss(layers, *arguments)
    return value, *torch.autograd.grad(value, layers)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_transformers_own(masked, compiled, device):
    layers = gaussian(4, 60, 8, device=device, dtype=torch.float32).unbind()
    mask = MASK.to(device) if masked else None
    loss = torch.compile(load_balancing_loss, fullgraph=True, backend="aot_eager", disable=not compiled)
    want = with_gradients(load_balancing_loss_func, layers, 8, 3, mask)
    assert_all_near(with_gradients(loss, layers, 3, mask), want, 1e-5)


def test_layers_that_collapse_onto_different_experts_are_unbalanced_only_per_layer():
    layers = [50.0 * (torch.arange(8) // 2 == layer).expand(6, 8) for layer in range(4)]
    assert load_balancing_loss(layers, 2) == pytest.approx(2)
    assert load_balancing_loss(layers, 2, per_layer=True) == pytest.approx(8)


@pytest.mark.parametrize("compiled", [False, True])
def test_per_layer_is_the_mean_of_transformers_loss_of_each(compiled, device):
    def mean(layers, top_k, mask):
        return sum(load_balancing_loss_func((layer,), 8, top_k, mask) for layer in layers) / len(layers)

    layers, mask = gaussian(4, 60, 8, device=device, dtype=torch.float32).unbind(), MASK.to(device)
    loss = torch.compile(load_balancing_loss, fullgraph=True, backend="aot_eager", disable=not compiled)
    got = with_gradients(functools.partial(loss, per_layer=True), layers, 3, mask)
    assert_all_near(got, with_gradients(mean, layers, 3, mask), 1e-5)


def test_it_matches_the_recorded_problem():
    with np.load(golden.path("problems/24_load_balancing_loss_fn__masked.npz")) as arrays:
        recorded = {key: torch.tensor(array) for key, array in arrays.items() if key != "meta"}
    losses = [
        load_balancing_loss([recorded[f"{rank}/arg0/{i}"] for i in range(3)], 2, recorded[f"{rank}/arg3"])
        for rank in ("rank0", "rank1")
    ]
    # Their softmax was rounded to bfloat16.
    assert sum(losses) / 2 == pytest.approx(recorded["rank0/out0"].item(), rel=1e-3)


def test_padding_counts_for_nothing_even_as_nan():
    logits = gaussian(3, 20, 8, device="cpu", dtype=torch.float32)
    want, kept = with_gradients(load_balancing_loss, [logits[MASK]], 2)
    logits[~MASK] = torch.nan
    loss, gradient = with_gradients(load_balancing_loss, [logits], 2, MASK)
    assert_all_near([loss, gradient[MASK]], [want, kept], 1e-5)
    assert not gradient[~MASK].any()


def test_an_even_load_gives_top_k_and_no_tokens_give_zero():
    assert load_balancing_loss(torch.eye(8) + torch.eye(8).roll(1, 1), 2) == pytest.approx(2)
    assert load_balancing_loss(torch.ones(0, 8), 2) == 0
    assert load_balancing_loss(torch.ones(4, 8), 2, torch.zeros(4)) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([], 2), ValueError, "at least one layer"),
        ((None, 2), TypeError, "router_logits must be a tensor; got NoneType"),
        (
            ([torch.ones(4, 8), torch.ones(4, 6)], 2),
            ValueError,
            r"one E for all layers; got \(4, 8\), \(4, 6\)",
        ),
        ((torch.ones(4, 8), 9), ValueError, "top_k must be from 1 to the 8 experts; got 9"),
        ((torch.ones(4, 8), 2, MASK), ValueError, r"a layer's 4 tokens; got shape \(3, 20\)"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(arguments, error, message):
    with pytest.raises(error, match=message):
        load_balancing_loss(*arguments)
