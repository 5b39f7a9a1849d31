"""Users' own kernels, and the all-gather that they can follow."""

import pytest
import torch
import triton
import triton.language as tl

import narrowgauge as ng
from narrowgauge.comm import device as link
from support.collectives import as_symmetric, call_and_differentiate, draw, expected
from support.compare import assert_all_near, assert_all_same
from support.ranks import worlds


@triton.jit
def pass_round_the_ring(x, out, state, offsets, TURNS: tl.constexpr, BLOCK: tl.constexpr):
    """Each turn adds one to what came from the left, and writes it into the next row on the right."""
    channel, index = link.open_channel(state, 7), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    left, right = (channel.rank + channel.size - 1) % channel.size, (channel.rank + 1) % channel.size
    channel = link.barrier(channel)
    values = tl.load(x + index)
    for turn in range(1, TURNS + 1):
        row = x + turn * tl.num_programs(0) * BLOCK
        tl.store(link.on_rank(row, offsets, right) + index, values + 1)
        link.signal(channel, right)
        channel = link.wait(channel, left)
        values = tl.load(row + index)
    tl.store(out + index, tl.where(link.close_channel(channel), values, float("nan")))


@triton.jit
def wait_for_nothing(out, state, CLOSES: tl.constexpr):
    channel = link.open_channel(state)
    if CLOSES:
        tl.store(out, link.close_channel(link.wait(channel, 1)).to(tl.float32))


def ring(group, x):
    shared, out = as_symmetric(x, group), torch.empty_like(x[0])
    for _ in range(2):
        peers = ng.comm.peers(shared, group=group)
        pass_round_the_ring[(2,)](shared, out, peers.state, peers.offsets, len(x) - 1, x.shape[1] // 2)
    return out, ng.comm.all_gather(out, group=group)


@worlds(kernels=(3,), streams=(8,))
def test_signals_order_the_writes_of_a_users_kernel(world):
    xs = draw(world.size, 3, 2048, dtype=torch.float32)
    want = [xs[rank - 2][0] + 1 + 1 for rank in range(world.size)]
    assert_all_same(world.run(ring, [(x,) for x in xs])[0], [want[0], torch.cat(want)])


def misuse(group, x, *, closes):
    shared = as_symmetric(x, group)
    with pytest.raises(ValueError, match=r"must come from ng\.comm\.empty"):
        ng.comm.peers(x, group=group)
    ng.comm.configure(group, timeout=0.2)
    state = ng.comm.peers(shared, group=group).state
    for _ in range(2):
        wait_for_nothing[(1,)](x, state, closes)
    with pytest.raises(ng.comm.CommError) as caught:
        ng.comm.check(group)
    ng.comm.configure(group, timeout=60)
    ng.comm.reset(group)
    return str(caught.value), x


@worlds(kernels=(2,))
def test_a_signal_that_never_comes_and_a_channel_left_open(world):
    said, x = world.run(misuse, [(torch.ones(1),)] * 2, closes=True)[0]
    assert (said.partition(" within")[0], x) == ("rank 1 of the group did not arrive", 0)
    assert "never closed its channel" in world.run(misuse, [(torch.ones(1),)] * 2, closes=False)[0][0]


def gather_by_copy_engine(group, x, *, symmetric):
    gathering = ng.comm.start_all_gather(as_symmetric(x, group) if symmetric else x, chunks=3, group=group)
    return gathering.wait(), gathering.progress


@worlds(kernels=(3,), distributed=(3,), streams=(8,))
@pytest.mark.parametrize(("columns", "symmetric"), [(0, False), (5, True), (5, False), (1_000_001, False)])
def test_the_copy_engine_fills_every_chunk_and_flag(world, columns, symmetric):
    # The widest needs the workspace twice, which on the CPU is smaller.
    xs = draw(world.size, 6, columns if world.kind == "streams" else min(columns, 100_001))
    got = world.run(gather_by_copy_engine, [(x,) for x in xs], symmetric=symmetric)
    assert_all_same([out for out, _ in got], expected("all_gather", xs))
    assert all(progress.tolist() == [[1] * 3] * world.size for _, progress in got)
    assert set(world.launches) == (set() if world.kind == "distributed" else {"portable_barrier"})


@worlds(kernels=(2,), distributed=(2,))
def test_the_copy_engines_result_has_a_gradient(world):
    xs, grads = draw(2, 3, 8), draw(2, 6, 8, seed=1)
    inputs = [({"x": x}, [grad]) for x, grad in zip(xs, grads, strict=True)]
    got = world.run(call_and_differentiate, inputs, name="start_all_gather")
    assert_all_near([dx for _, dx in got], expected("reduce_scatter", grads), 0)
