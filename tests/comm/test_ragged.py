import random

import numpy as np
import pytest
import torch

import narrowgauge as ng
from support.collectives import as_symmetric, call, call_and_differentiate, draw, expected_ragged, rounded
from support.compare import assert_all_same
from support.ranks import worlds


def draw_splits(ranks, most, seed):
    """Rank 0 sends nothing, and rank 1 receives nothing."""
    chance = random.Random(seed)
    return [[chance.randrange(most) * (i != 0 and j != 1) for j in range(ranks)] for i in range(ranks)]


@worlds(kernels=(2, 3, 4), distributed=(3,), streams=(2, 3, 4, 8))
@pytest.mark.parametrize(("wire", "symmetric"), [(None, False), (None, True), ("mxfp8", False)])
def test_rows_arrive_in_rank_order_and_zeros_follow(world, wire, symmetric, device):
    most = 40 if device.type == "cpu" else 3000
    table, capacity = draw_splits(world.size, most, seed=0), world.size * most
    xs = draw(world.size, capacity, 2, 512)
    # Only a symmetric tensor has the same number of rows everywhere.
    xs = xs if symmetric else [x[: sum(splits)] for x, splits in zip(xs, table, strict=True)]
    inputs = list(zip(xs, torch.tensor(table), strict=True))
    got = world.run(call, inputs, name="all_to_all_v", capacity=capacity, wire=wire, symmetric=symmetric)
    assert_all_same([out for out, _ in got], expected_ragged(xs, table, capacity, wire))
    assert_all_same([splits for _, splits in got], torch.tensor(table).T)
    assert world.launches == ([] if world.kind == "distributed" else ["portable_ragged_all_to_all"])


@worlds(kernels=(3,), distributed=(3,), streams=(8,))
@pytest.mark.parametrize(
    ("row", "dtype", "wire"),
    [((), torch.int64, None), ((7,), torch.uint8, None), ((50,), torch.float32, "fp8")],
)
def test_odd_rows_fill_a_capacity_exactly(world, row, dtype, wire):
    table = draw_splits(world.size, 9, seed=1)
    splits, xs = torch.tensor(table, dtype=torch.int32), draw(world.size, 80, *row, dtype=dtype)
    capacity = np.sum(table, 0).max()
    got = world.run(
        call, list(zip(xs, splits, strict=True)), name="all_to_all_v", capacity=capacity, wire=wire
    )
    assert_all_same([out for out, _ in got], expected_ragged(xs, table, capacity, wire))
    assert got[0][1].dtype == torch.int32


@worlds(kernels=(4,), distributed=(4,), streams=(4,))
def test_every_rank_takes_part_in_backward_even_without_rows(world):
    table = [[0, 0, 0, 0], [2, 0, 1, 1], [100, 0, 8, 20], [0, 0, 0, 1]]
    xs = [x[:rows].requires_grad_() for x, rows in zip(draw(4, 128, 64), (0, 5, 128, 1), strict=True)]
    want, grads = expected_ragged(xs, table, 128), draw(4, 128, 64, seed=1)
    inputs = [({"x": x, "splits": torch.tensor(s)}, [g]) for x, s, g in zip(xs, table, grads, strict=True)]
    got = world.run(call_and_differentiate, inputs, name="all_to_all_v", capacity=128)
    assert_all_same([dx for _, dx in got], torch.autograd.grad(want, xs, grads))


@worlds(kernels=(1, 3), distributed=(3,), streams=(2, 8))
@pytest.mark.parametrize("wire", [None, "mxfp8"])
def test_an_unequal_gather_and_its_gradient(world, wire):
    counts = [5, 0, 70, 1, 33, 0, 2, 9][: world.size]
    xs = [x[:rows] for x, rows in zip(draw(world.size, 70, 2, 96), counts, strict=True)]
    grads, options = (
        draw(world.size, sum(counts) + 3, 2, 96, seed=1),
        {"capacity": sum(counts) + 3, "wire": wire},
    )
    want = torch.cat([*(rounded(x, wire).to(x.dtype) for x in xs), torch.zeros_like(grads[0][:3])])
    for out, got in world.run(call, [(x,) for x in xs], name="all_gather_v", **options):
        assert torch.equal(out, want)
        assert got.tolist() == counts
    assert world.launches == ([] if world.kind == "distributed" else ["portable_ragged_all_to_all"])
    inputs = [({"x": x}, [grad]) for x, grad in zip(xs, grads, strict=True)]
    terms = torch.stack([rounded(grad, wire).to(grad.dtype)[:-3] for grad in grads])
    got = world.run(call_and_differentiate, inputs, name="all_gather_v", **options)
    assert_all_same([dx for _, dx in got], terms.sum(0).split(counts))


@worlds(kernels=(1, 3), distributed=(3,), streams=(2, 8))
@pytest.mark.parametrize(
    ("shift", "shape", "wire"), [(1, (9, 50), None), (-1, (), None), (5, (4, 128), "fp8"), (0, (0, 3), None)]
)
def test_a_ring_shift_and_its_gradient(world, shift, shape, wire):
    xs, grads = (draw(world.size, *shape, seed=seed) for seed in range(2))
    inputs = [({"x": x}, [grad]) for x, grad in zip(xs, grads, strict=True)]
    got = world.run(call_and_differentiate, inputs, name="ring_shift", shift=shift, wire=wire)
    for rank, results in enumerate(got):
        sent = xs[(rank - shift) % world.size], grads[(rank + shift) % world.size]
        assert_all_same(results, [rounded(x, wire).to(x.dtype) for x in sent])
    assert set(world.launches) == (set() if world.kind == "distributed" else {"portable_ragged_all_to_all"})


def send_part_of_a_symmetric_tensor(group, x):
    part = as_symmetric(x, group)[: group.rank()]
    splits = x.new_tensor([len(part), 0], dtype=torch.int64)
    gathered = ng.comm.all_gather_v(part, capacity=1, group=group)[0]
    return gathered, ng.comm.all_to_all_v(part, splits, capacity=1, group=group)[0]


@worlds(kernels=(2,))
def test_a_rank_whose_symmetric_tensor_has_no_rows_finds_its_peers(world):
    xs = draw(2, 3, 40)
    got = world.run(send_part_of_a_symmetric_tensor, [(x,) for x in xs])
    assert_all_same([*got[0], *got[1]], [xs[1][:1]] * 3 + [torch.zeros_like(xs[1][:1])])


def gather_under_autocast(group, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        out = ng.comm.all_gather_v(x.requires_grad_(), capacity=6, group=group)[0]
    return out.detach().float(), torch.autograd.grad(out, x, torch.ones_like(out))[0].float()


@worlds(distributed=(3,))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_an_unequal_gather_takes_any_dtype(world, dtype):
    xs = draw(3, 2, 8, dtype=dtype)
    for results in world.run(gather_under_autocast, [(x,) for x in xs]):
        assert_all_same(results, [torch.cat(xs).float(), torch.full((2, 8), 3.0)])


def exchange_and_recover(group, x, splits):
    out = None
    with pytest.raises(ng.comm.CommError) as caught:  # noqa: PT012
        out, _ = ng.comm.all_to_all_v(x, splits, capacity=768, group=group)
        ng.comm.check(group)
    ng.comm.reset(group)
    return str(caught.value), out, ng.comm.all_gather(x[0], group=group)


@worlds(kernels=(4,), distributed=(4,))
@pytest.mark.parametrize(
    ("splits_of_rank_2", "message"),
    [
        ([512, 0, 0, 0], "rank 0 was sent 2048 rows, which is more than its capacity"),
        ([0, -1, 0, 0], "rank 2's splits are negative"),
        ([0, 300, 0, 300], "rank 2's splits are negative, or add up to more rows than it has"),
        ([2**62] * 4, "rank 2's splits"),
    ],
)
def test_every_rank_learns_of_an_overflow_or_of_bad_splits(world, splits_of_rank_2, message):
    table, xs = torch.tensor([[512, 0, 0, 0]] * 4), draw(4, 512, 64)
    table[2] = torch.tensor(splits_of_rank_2)
    for said, out, afterwards in world.run(exchange_and_recover, list(zip(xs, table, strict=True))):
        assert message in said
        assert out is None if world.kind == "distributed" else out.isnan().all()
        assert torch.equal(afterwards, torch.cat([x[0] for x in xs]))
