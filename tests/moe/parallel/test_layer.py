"""The layer across ranks, against the layer on one."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.comm.control import member_of
from support.compare import assert_all_near, assert_all_same, assert_near
from support.layers import TOLERANCE, Layer
from support.ops import opcheck_calls
from support.problems import gaussian
from support.ranks import worlds

CPU = torch.device("cpu")
# Owners round their partial sums, and gradients of the two ranks meet in another order.
ROUNDING = 0.006


def run_experts(group, *layer, **options):
    return Layer(*layer).run(group=group, **options)


def run_across(world, layer, tokens, **options):
    """The ranks' results, joined into what one rank would give."""
    results = world.run(run_experts, [tuple(own) for own in layer.split(tokens)], **options)
    kernels = {"portable_dispatch", "portable_combine"}
    assert not world.launches if world.kind == "distributed" else kernels <= set(world.launches)
    return [torch.cat(pieces) for pieces in zip(*results, strict=True)]


@worlds(kernels=(2, 4), distributed=(2, 4), streams=(4,))
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_the_output_and_all_gradients_are_the_one_rank_layers(world, recipe):
    tokens = [0, 5, 128, 1] if world.size == 4 else [90, 44]
    layer = Layer.draw(134, 128, 128, 4, 2, CPU)
    results = run_across(world, layer, tokens, recipe=recipe, capacity=200)
    assert_all_near(results, layer.exact(), TOLERANCE[recipe])
    # With FP8, only the weights' gradients have operands that were rounded again.
    same = 5 if recipe == "bf16" else 3
    assert_all_near(results[:same], layer.run(recipe=recipe)[:same], ROUNDING if recipe == "bf16" else 0.012)
    if recipe == "fp8" and world.kind != "distributed":
        assert sum(name.endswith("_fp8_recast") for name in world.launches) == 2


@worlds(distributed=(2,), streams=(2,))
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("mxfp8", {}),
        ("mxfp8", {"exact": True}),
        ("nvfp4", {}),
        ("bf16", {"pair": True}),
        ("fp8", {"pair": True}),
    ],
)
def test_every_recipe_with_odd_sizes_and_tiny_gradients(world, recipe, options):
    layer = Layer.draw(70, 144, 48, 6, 3, CPU)
    layer = layer._replace(grad=layer.grad * 2**-30)
    results = run_across(world, layer, [50, 20], recipe=recipe, capacity=300, **options)
    assert_all_near(results, layer.exact(), TOLERANCE[recipe])


@worlds(kernels=(2,), distributed=(2,), streams=(2,))
def test_a_rank_that_receives_nothing_takes_part_and_gets_zeros(world):
    layer = Layer.draw(12, 32, 16, 4, 2, CPU)
    layer.ids.remainder_(2)[3] = -1
    results = run_across(world, layer, [5, 7], recipe="bf16", capacity=24)
    assert_all_near(results, layer.exact(), TOLERANCE["bf16"])
    assert not any(gradient[2:].any() for gradient in results[3:])


def first_slots(ids, limit):
    """The stated rule, slot by slot."""
    kept, seen = ids.clone().flatten(), {}
    for slot, expert in enumerate(kept.tolist()):
        seen[expert] = seen.get(expert, 0) + 1
        kept[slot] = expert if seen[expert] <= limit else -1
    return kept.view(ids.shape)


@worlds(distributed=(2, 4), streams=(4,))
def test_static_capacity_drops_each_ranks_later_slots(world):
    layer, tokens = Layer.draw(60, 32, 16, 4, 2, CPU), [30, 0, 27, 3] if world.size == 4 else [50, 10]
    kept = torch.cat([first_slots(ids, 6) for ids in layer.ids.split(tokens)])
    results = run_across(world, layer, tokens, recipe="bf16", expert_capacity=6)
    assert_all_near(results, layer._replace(ids=kept).exact(), TOLERANCE["bf16"])


def test_one_rank_drops_by_the_same_rule_and_counts(device):
    layer = Layer.draw(60, 32, 16, 4, 2, device)
    layer.ids[:5] = torch.tensor([-1, 4])
    kept = torch.where(layer.ids == 4, 4, first_slots(layer.ids, 6))
    out, dropped = ng.moe.experts(*layer[:5], expert_capacity=6, return_dropped=True)
    assert_all_same([out], [ng.moe.experts(*layer._replace(ids=kept)[:5])])
    assert dropped == 110 - 24
    assert ng.moe.experts(*layer[:5], return_dropped=True)[1] == 0


OPTIONS = {"recipe": "bf16", "shared_intermediate": 16, "dtype": torch.float32}


def differentiate_module(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    names, leaves = zip(("x", x), *layer.named_parameters(), strict=True)
    return {"out": out, **dict(zip(names, torch.autograd.grad(out.square().sum(), leaves), strict=True))}


def run_module(group, state, x, **options):
    layer = ng.moe.MoE(32, 16, 4, 2, group=group, capacity=80, device=x.device, **options)
    layer.load_state_dict(state)
    return differentiate_module(copy.deepcopy(layer), x)


@worlds(kernels=(2,), distributed=(2, 4))
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4, "share_lora": True}], ids=["plain", "lora"])
def test_every_gradient_of_the_module_matches_the_routers_included(world, lora):
    if lora and world.kind == "kernels" and not torch.cuda.is_available():
        pytest.skip("too slow for Triton's interpreter")
    torch.manual_seed(0)
    whole, x = ng.moe.MoE(32, 16, 4, 2, **OPTIONS, **lora), gaussian(40, 32, device=CPU, dtype=torch.float32)
    for name, weight in whole.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(weight, std=0.2)
    inputs = [(whole.state_dict(), own) for own in x.split([25, 15] if world.size == 2 else [9, 0, 30, 1])]
    results = world.run(run_module, inputs, **OPTIONS, **lora)
    for name, want in differentiate_module(whole, x).items():
        pieces = [result[name] for result in results]
        for got in pieces if pieces[0].shape == want.shape else [torch.cat(pieces)]:
            assert_near(got, want, ROUNDING)


def build_with_own_seed(group, *, same_seed):
    torch.manual_seed(0 if same_seed else group.rank())
    with pytest.raises(ValueError, match="2 ranks must divide the experts"):
        ng.moe.MoE(8, 8, 3, 2, group=group)
    return ng.moe.MoE(8, 8, 4, 2, group=group, lora_rank=2, share_lora=True).state_dict()


@worlds(distributed=(2,))
@pytest.mark.parametrize("same_seed", [False, True])
def test_ranks_start_with_equal_copies_and_distinct_experts(world, same_seed):
    first, second = world.run(build_with_own_seed, [()] * 2, same_seed=same_seed)
    distinct = {name for name in first if not torch.equal(first[name], second[name])}
    assert distinct == {"gate_up", "down", "down_lora_a"}
    assert first["down"].shape == (2, 8, 8)


def checkpointed_first_and_then_plain(group, x, *, backend):
    """The router's scores are nearly tied, and nothing is known of the tokens beforehand."""
    member_of(group).max_tokens = None
    torch.compiler.reset()
    layer = ng.moe.MoE(32, 16, 4, 2, group=group, recipe="bf16", device=x.device, dtype=x.dtype)
    layer.router.data = layer.router.data[:1] * (1 + 2**-7 * torch.arange(4).to(x)[:, None])
    plain = layer.forward
    layer.forward = functools.partial(checkpoint, plain, use_reentrant=False)
    if backend:
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend=backend, dynamic=True)
    checkpointed = differentiate_module(layer, x)
    layer.forward = plain
    return checkpointed, differentiate_module(layer, x), member_of(group).max_tokens


@worlds(kernels=(2,), distributed=(2,))
def test_a_first_call_may_be_checkpointed_and_compiled(world, device):
    backend = "inductor" if device.type == "cuda" else None if world.kind == "kernels" else "aot_eager"
    inputs = [(x,) for x in gaussian(16, 32, device=CPU).split([6, 10])]
    for checkpointed, plain, max_tokens in world.run(
        checkpointed_first_and_then_plain, inputs, backend=backend
    ):
        assert_all_near(checkpointed.values(), plain.values(), 0.02 if backend == "inductor" else 0)
        assert max_tokens == 10


def compiled_sum(group, *tensors):
    x, ids, weights, gate_up, down, _ = tensors
    torch.compiler.reset()

    def loss(x, gate_up):
        out = ng.moe.experts(x, ids, weights, gate_up, down, group=group, recipe="bf16", capacity=16)
        return ng.comm.all_to_all_v(out, ids.new_zeros(2), capacity=len(x), group=group)[0].sum() + out.sum()

    leaves = x.requires_grad_(), gate_up.requires_grad_()
    return [torch.autograd.grad(run(*leaves), leaves) for run in (torch.compile(loss, fullgraph=True), loss)]


@pytest.mark.gpu
@worlds(kernels=(2,), distributed=(2,))
def test_inductor_keeps_the_calls_of_a_rank_without_tokens(world):
    inputs = [tuple(own) for own in Layer.draw(8, 32, 16, 4, 2, CPU).split([0, 8])]
    for compiled, eager in world.run(compiled_sum, inputs):
        assert_all_same(compiled, eager)


def check_ops(group, *tensors):
    """The capacity is just full: rows that nothing filled are never read, but opcheck would compare them."""
    layer = Layer(*tensors)
    options = {"group": group, "capacity": layer.ids.numel()}

    def with_own_experts():
        x, weights = layer.x.requires_grad_(), layer.weights.requires_grad_()
        sent = ng.moe.dispatch(x, layer.ids, weights, 4, **options)
        ng.moe.combine(sent.rows, sent)

    assert {"plan_dispatch", "experts", "experts_backward"} <= set(
        opcheck_calls(lambda: layer.run(**options))
    )
    assert {"dispatch", "combine"} <= set(opcheck_calls(with_own_experts))


@worlds(distributed=(2,))
def test_opcheck(world):
    layer = Layer.draw(8, 32, 16, 4, 2, CPU)
    layer.ids.copy_(torch.arange(16).view(8, 2) % 4)
    world.run(check_ops, [tuple(own) for own in layer.split([4, 4])])
