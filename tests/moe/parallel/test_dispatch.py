"""`dispatch` and `combine`, against what all ranks' inputs give in one place."""

import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.comm import layout
from narrowgauge.comm.wire import WIRES
from narrowgauge.moe.parallel.symmetric import tiles
from support.collectives import rounded
from support.compare import assert_all_same, assert_near, assert_same_bits
from support.links import counting_link_bytes
from support.ranks import worlds


def draw_ranks(tokens, width, experts, slots, *, dtype=torch.bfloat16, seed=0):
    """Some slots name no expert, in either way, and some tokens name one twice."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(count, width, generator=generator).to(dtype),
            torch.randint(-1, experts + 1, (count, slots), generator=generator),
            torch.rand(count, slots, generator=generator),
        )
        for count in tokens
    ]


def across(x, wire):
    return torch.stack([rounded(row, wire) for row in x]).to(x.dtype) if wire and len(x) else x


def expected_arrivals(inputs, experts, capacity, wire=None, expert_capacity=None):
    """Each rank's rows, offsets, experts and weights."""
    local, width = experts // len(inputs), inputs[0][0].shape[1]
    inputs = [(across(x, wire), ids, weights) for x, ids, weights in inputs]
    for owner in range(len(inputs)):
        rows, weights = inputs[0][0].new_zeros(capacity, width), torch.zeros(capacity)
        ids, offs, row = torch.full((capacity,), -1, dtype=torch.int32), [], 0
        for expert in range(local):
            for x, their_ids, their_weights in inputs:
                for token, slot in (their_ids == owner * local + expert).nonzero()[:expert_capacity]:
                    rows[row], ids[row], weights[row] = x[token], expert, their_weights[token, slot]
                    row += 1
            row = row if expert_capacity is None else (expert + 1) * capacity // local
            offs.append(row)
        yield rows, torch.tensor(offs, dtype=torch.int32), ids, weights


def arrive(group, *inputs, **options):
    sent = ng.moe.dispatch(*inputs, group=group, **options)
    return sent.rows, sent.offs, sent.expert_ids, sent.expert_weights, sent.dropped


def scale_by_expert(group, x, ids, weights, *, weigh=True, **options):
    """Expert e multiplies by e + 1. Returns the output and its square's gradients."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    sent = ng.moe.dispatch(x, ids, weights, group=group, **options)
    factor = sent.expert_ids + group.rank() * len(sent.offs) + 1
    rows = sent.rows * (factor if weigh else factor * sent.expert_weights)[:, None].to(x.dtype)
    out = ng.moe.combine(rows.masked_fill(sent.expert_ids[:, None] < 0, torch.nan), sent, weigh=weigh)
    return out, *torch.autograd.grad(out, (x, weights), out.detach())


def expected_scaling(x, ids, weights, experts):
    x, weights = x.double().requires_grad_(), weights.double().requires_grad_()
    out = x * (weights * (ids + 1) * (ids < experts)).sum(1, keepdim=True)
    return out, *torch.autograd.grad(out, (x, weights), out.detach())


def assert_took_its_transport(world):
    ours = {"count_slots", "place_slots", "portable_dispatch"}
    assert not world.launches if world.kind == "distributed" else ours <= set(world.launches)


@worlds(kernels=(2, 3, 4), distributed=(3,), streams=(8,))
@pytest.mark.parametrize("wire", [None, "fp8", "mxfp8", "int8"])
def test_rows_arrive_sorted_and_rounded_once(world, wire):
    experts = 2 * world.size
    inputs = draw_ranks([50, 0, 1, 7, 3, 20, 9, 2][: world.size], 144, experts, 3)
    results = world.run(arrive, inputs, num_experts=experts, capacity=100, wire=wire)
    for (*got, dropped), want in zip(results, expected_arrivals(inputs, experts, 100, wire), strict=True):
        # A tie between two integers may go either way.
        assert_near(got[0], want[0], 1e-3 if wire == "int8" else 0)
        assert_all_same(got[1:], want[1:])
        assert dropped == 0
    assert_took_its_transport(world)


@worlds(kernels=(2,), distributed=(2, 4), streams=(4,))
def test_static_slots_go_to_each_ranks_first_tokens_and_the_rest_are_counted(world):
    inputs = draw_ranks([40, 3, 0, 17][: world.size], 32, 8, 2)
    results = world.run(arrive, inputs, num_experts=8, expert_capacity=5, wire=None)
    wanted = expected_arrivals(inputs, 8, 40, expert_capacity=5)
    for (*got, dropped), want, (_, ids, _) in zip(results, wanted, inputs, strict=True):
        assert_all_same(got, want)
        assert dropped == sum(max((ids == expert).sum() - 5, 0) for expert in range(8))
    assert results[0][-1] > 0


@worlds(kernels=(2,), distributed=(4,), streams=(4,))
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"wire": None, "capacity": 60}, 0.01),
        ({"wire": None, "expert_capacity": 20, "weigh": False}, 0.01),
        ({"wire": "fp8", "capacity": 60}, 0.06),
    ],
)
def test_combine_adds_weighted_rows_and_ignores_unused_ones(world, options, tolerance):
    inputs = draw_ranks([20, 0, 5, 1][: world.size], 48, 4, 3)
    for got, own in zip(world.run(scale_by_expert, inputs, num_experts=4, **options), inputs, strict=True):
        for result, want in zip(got, expected_scaling(*own, 4), strict=True):
            assert_near(result, want, tolerance)
    assert_took_its_transport(world)


@worlds(kernels=(2,), distributed=(3,), streams=(5,))
@pytest.mark.parametrize("seed", range(2))
def test_any_sizes_and_dtypes(world, seed):
    chance = random.Random(seed + world.size)
    width, slots, experts = (
        chance.choice([1, 7, 130]),
        chance.randint(1, 5),
        world.size * chance.randint(1, 70),
    )
    tokens = [chance.randrange(150) for _ in range(world.size)]
    inputs = draw_ranks(tokens, width, experts, slots, dtype=torch.float32, seed=seed)
    inputs = [(x.T.contiguous().T, ids.int(), weights) for x, ids, weights in inputs]
    options = {"num_experts": np.int64(experts), "capacity": np.sum(tokens) * slots, "wire": None}
    for got, own in zip(world.run(scale_by_expert, inputs, **options), inputs, strict=True):
        for result, want in zip(got, expected_scaling(*own, experts), strict=True):
            assert_near(result, want, 1e-5)


@worlds(kernels=(2,), streams=(4,))
def test_rows_wider_than_the_workspace_go_in_several_launches_and_rounds(world):
    inputs = draw_ranks([3] + [1] * (world.size - 1), 66000, 4, 2, dtype=torch.float32, seed=1)
    results = world.run(scale_by_expert, inputs, num_experts=4, capacity=8, wire=None)
    for got, own in zip(results, inputs, strict=True):
        for result, want in zip(got, expected_scaling(*own, 4), strict=True):
            assert_near(result, want, 1e-5)
    assert world.launches.count("portable_dispatch") == 5


def many_tokens_and_then_few(group, x, ids, weights):
    ng.comm.configure(group, max_tokens=len(x))
    ng.moe.dispatch(x, ids, weights, 4, group=group, wire=None)
    return arrive(group, x[:3], ids[:3], weights[:3], 4, wire=None)[:4]


@worlds(kernels=(2,), distributed=(2,), streams=(2,))
def test_nothing_of_a_larger_dispatch_is_left_in_the_next(world):
    inputs = draw_ranks([1024] * 2, 16, 4, 1)
    wanted = expected_arrivals([[t[:3] for t in own] for own in inputs], 4, 2048)
    for got, want in zip(world.run(many_tokens_and_then_few, inputs), wanted, strict=True):
        assert_all_same(got, want)
        assert (got[2][6:] == -1).all()


def count_dispatch_bytes(group, *inputs, **options):
    with counting_link_bytes(group, inputs[0].device) as counts:
        ng.moe.dispatch(*inputs, 4, group=group, capacity=128, **options)
    return sum(counts)


def count_forward_bytes(group, x, ids, weights, *, recipe):
    """The sums that come back are bfloat16 in any recipe."""
    gate_up, down = x.new_ones(2, 2, x.shape[1]), x.new_ones(2, x.shape[1], 1)
    with counting_link_bytes(group, x.device) as counts:
        ng.moe.experts(x, ids, weights, gate_up, down, recipe=recipe, group=group, capacity=32)
    return sum(counts) - x.nbytes


@worlds(kernels=(2,), distributed=(2,))
def test_a_token_crosses_once_in_at_most_54_percent_of_bf16s_bytes(world, device):
    if device.type == "cuda" and world.kind == "kernels":
        pytest.skip("the kernels' accesses are counted in Triton's interpreter")
    # Both of each token's experts are on the other rank.
    inputs = [
        (x, torch.tensor([[2, 3]] * 16) - 2 * rank, weights)
        for rank, (x, _, weights) in enumerate(draw_ranks([16, 16], 2048, 4, 2))
    ]
    counts = [sum(world.run(count_dispatch_bytes, inputs, wire=wire)) for wire in ("fp8", "mxfp8")]
    counts.append(sum(world.run(count_forward_bytes, inputs, recipe="fp8")))
    assert all(0.5 < count / (2 * inputs[0][0].nbytes) <= 0.54 for count in counts), counts


def compiled_and_eager(group, x, ids, weights, **options):
    def work(x, ids, weights):
        sent = ng.moe.dispatch(x, ids, weights, 4, group=group, **options)
        return ng.moe.combine(sent.rows * 2, sent)

    torch.compiler.reset()
    results = []
    for function in (torch.compile(work, fullgraph=True, backend="aot_eager"), work):
        leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_()]
        out = function(leaves[0], ids, leaves[1])
        results.append([out, *torch.autograd.grad(out, leaves, x)])
    return results


@worlds(kernels=(2,), distributed=(2,))
def test_they_compile_to_one_graph(world):
    options = {"capacity": 40} if world.kind == "kernels" else {"expert_capacity": 3}
    for compiled, eager in world.run(compiled_and_eager, draw_ranks([9, 4], 32, 4, 2), **options):
        assert_all_same(compiled, eager)


def refuse_bad_input(group, x, ids, weights):
    for arguments, options, error, words in [
        ((x, ids, weights, 3), {}, ValueError, "2 ranks must divide the experts.*got 3"),
        ((x[0], ids, weights, 4), {}, ValueError, r"x must have shape \(T, H\)"),
        ((x, ids[:, :0], weights[:, :0], 4), {}, ValueError, "k must be from 1 to 256; got 0"),
        ((x, ids, weights, 4), {"wire": "fp4"}, ValueError, "wire must be one of"),
        ((x, ids, weights, 4), {"capacity": 0}, ValueError, "capacity must be at least 1"),
        ((x, ids, weights, 4), {"capacity": 2**28}, ValueError, "must be at most 268435456"),
        ((x, ids, weights, 4), {"capacity": 8, "expert_capacity": 2}, ValueError, "give only one"),
        ((x, ids, weights, 4), {"group": None}, ValueError, "needs a group"),
    ]:
        with pytest.raises(error, match=words):
            ng.moe.dispatch(*arguments, **{"group": group} | options)
    sent = ng.moe.dispatch(x, ids, weights, 4, group=group, capacity=16)
    with pytest.raises(ValueError, match=r"rows must have shape \(capacity=16, N\); got \(15, 8\)"):
        ng.moe.combine(sent.rows[1:], sent)
    return ng.moe.combine(sent.rows[:, :3], sent).shape


@worlds(distributed=(2,))
def test_bad_input_is_named_and_leaves_the_group_working(world):
    assert world.run(refuse_bad_input, draw_ranks([4, 2], 8, 4, 2)) == [(4, 3), (2, 3)]


@worlds(kernels=(2,), distributed=(2,))
def test_a_nan_stays_in_its_token(world):
    inputs = draw_ranks([6, 6], 32, 4, 2)
    inputs[0][0][2, 5], inputs[0][1][2] = torch.nan, 3
    outs = [out for out, *_ in world.run(scale_by_expert, inputs, num_experts=4, capacity=24)]
    assert_same_bits(torch.cat(outs).isnan().any(1), torch.arange(12) == 2)


@given(
    st.integers(1, 256),
    st.integers(0, 17).flatmap(lambda bits: st.integers(0, 2**bits)),
    st.sampled_from([2, 4]),
    st.integers(1, 8),
    st.sampled_from([None, "fp8", "mxfp8"]),
)
@example(1, 28, 2, 8, None)
@settings(max_examples=300)
def test_a_round_fits_in_a_buffer_of_the_workspace(top_k, width, item_bytes, ranks, wire):
    (combine, *_), span = tiles.for_combine(top_k, width, item_bytes, 1, ranks)
    staged = ranks * combine.tokens * min(span, width) * item_bytes
    assert combine.header_bytes + staged <= layout.BUFFER_BYTES
    dispatch, span = tiles.for_dispatch(top_k, width, item_bytes, wire, None, True)
    columns = min(span, width)
    staged = -(-columns // WIRES[wire].length) * WIRES[wire].block_bytes if wire else columns * item_bytes
    assert dispatch.header_bytes + dispatch.tokens * staged <= layout.BUFFER_BYTES
