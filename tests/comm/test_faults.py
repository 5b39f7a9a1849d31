"""Missing, late and mismatched ranks. None may end in a hang, or in a result that looks right."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from support import ranks
from support.collectives import as_symmetric, draw
from support.ranks import worlds

BOTH = worlds(kernels=(3,), distributed=(3,))
CALLS = {
    "all_reduce": lambda x, group: ng.comm.all_reduce(x, group=group),
    "all_gather": lambda x, group: ng.comm.all_gather(x, group=group),
    "float16": lambda x, group: ng.comm.all_reduce(x.half(), group=group),
    "transposed": lambda x, group: ng.comm.all_reduce(x.T, group=group),
    "longer": lambda x, group: ng.comm.all_reduce(x.repeat(3, 1), group=group),
    "empty": lambda x, group: ng.comm.all_reduce(x[:0], group=group),
    "wire": lambda x, group: ng.comm.all_reduce(x, group=group, wire="fp8"),
    "all_gather_v": lambda x, group: ng.comm.all_gather_v(x, capacity=600, group=group)[0],
    "narrower": lambda x, group: CALLS["all_gather_v"](x[:, :60], group),
    "short of room": lambda x, group: ng.comm.all_gather_v(x, capacity=500, group=group)[0],
    "ring_shift": lambda x, group: ng.comm.ring_shift(x, group=group),
    "backwards": lambda x, group: ng.comm.ring_shift(x, shift=-1, group=group),
    "all_gather_matmul": lambda x, group: ng.fused.all_gather_matmul(x, x.T, group=group, recipe="fp8"),
    "matmul_all_reduce": lambda x, group: ng.fused.matmul_all_reduce(x, x.T, group=group),
    "shallower": lambda x, group: CALLS["all_gather_matmul"](x[:, :60], group),
    "folded": lambda x, group: ng.fused.matmul_all_reduce(x.view(2, 96, 64), x.T, group=group),
    "rms_norm": lambda x, group: ng.fused.all_reduce_rms_norm(x, x[0], group=group)[0],
    "start_all_gather": lambda x, group: ng.comm.start_all_gather(x, group=group).wait(),
}


def attempt(name, x, group):
    """The error, and the result if there was one."""
    out = None
    try:
        out = CALLS[name](x, group)
        ng.comm.check(group)
    except ng.comm.CommError as error:
        return str(error), out
    return None, out


def inputs(world):
    return [(x,) for x in draw(world.size, 192, 64)]


def assert_failed(outcome, *words):
    said, out = outcome
    assert all(word in said for word in words), said
    assert out is None or out.isnan().all()


def rank_1_calls_something_else(group, x, *, usual, other, timeout=60):
    CALLS[usual](x, group)
    ng.comm.check(group)
    dist.barrier(group)
    ng.comm.configure(group, timeout=timeout)
    name = other if group.rank() == 1 else usual
    outcome = name and attempt(name, x, group)
    dist.barrier(group)
    later = attempt(usual, x, group)
    ng.comm.configure(group, timeout=60)
    ng.comm.reset(group)
    return outcome, later, attempt("all_reduce", x, group)


@BOTH
@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("all_gather", "rank 1 called all_gather of torch.bfloat16"),
        ("float16", "rank 1 called all_reduce of torch.float16"),
        *(
            (name, "both called all_reduce of torch.bfloat16, but")
            for name in ("transposed", "longer", "empty", "wire")
        ),
    ],
)
def test_a_rank_that_disagrees_is_named_on_every_rank(world, other, words):
    for outcome, _, after_reset in world.run(
        rank_1_calls_something_else, inputs(world), usual="all_reduce", other=other
    ):
        assert_failed(outcome, words, " 1 ")
        assert after_reset[0] is None
        assert after_reset[1].isfinite().all()


@BOTH
def test_a_rank_that_skips_a_call_is_named_and_the_fault_sticks(world):
    results = world.run(
        rank_1_calls_something_else, inputs(world), usual="all_reduce", other=None, timeout=0.3
    )
    for rank, (outcome, later, after_reset) in enumerate(results):
        assert_failed(later, "rank 1 of the group did not arrive within 0.3 s")
        if rank != 1:
            assert_failed(outcome, "rank 1 of the group did not arrive")
            assert later[1] is None
        assert after_reset[0] is None


@worlds(kernels=(2,))
@pytest.mark.parametrize("usual", ["all_gather_matmul", "matmul_all_reduce", "rms_norm", "start_all_gather"])
def test_fused_kernels_give_up_too(world, usual):
    results = world.run(rank_1_calls_something_else, inputs(world), usual=usual, other=None, timeout=0.2)
    assert_failed(results[0][0], "rank 1 of the group did not arrive")


@worlds(kernels=(2,), distributed=(2,))
@pytest.mark.parametrize(
    ("usual", "other"), [("all_gather_matmul", "shallower"), ("matmul_all_reduce", "folded")]
)
def test_padding_and_flattening_hide_no_difference(world, usual, other):
    for outcome, *_ in world.run(rank_1_calls_something_else, inputs(world), usual=usual, other=other):
        assert_failed(outcome, "ranks 0 and 1", "different shapes")


@BOTH
@pytest.mark.parametrize(
    ("usual", "other", "words"),
    [
        ("ring_shift", "backwards", "both called ring_shift"),
        ("ring_shift", "all_gather_v", "rank 1 called all_gather_v"),
        ("all_gather_v", "narrower", "both called all_gather_v"),
        ("all_gather_v", "short of room", "rank 1 was sent 576 rows"),
    ],
)
def test_rings_and_unequal_gathers_fail_on_every_rank(world, usual, other, words):
    for outcome, *_ in world.run(rank_1_calls_something_else, inputs(world), usual=usual, other=other):
        assert_failed(outcome, words)


@BOTH
@pytest.mark.parametrize("usual", ["ring_shift", "all_gather_v"])
def test_rings_and_unequal_gathers_give_up(world, usual):
    results = world.run(rank_1_calls_something_else, inputs(world), usual=usual, other=None, timeout=0.3)
    assert_failed(results[0][0], "rank 1 of the group did not arrive")


def rank_1_is_late(group, x):
    time.sleep(0.5 * (group.rank() == 1))
    return attempt("all_reduce", x, group)


@BOTH
def test_a_late_rank_succeeds(world):
    assert {said for said, _ in world.run(rank_1_is_late, inputs(world))} == {None}


def differ_in_setting(group, x, *, setting):
    shared, is_odd = as_symmetric(x, group), group.rank() == 1
    ng.comm.configure(group, max_sms=1 if is_odd and setting == "max_sms" else 1000)
    outcome = attempt("all_reduce", x if is_odd and setting == "symmetric" else shared, group)
    ng.comm.configure(group, max_sms=1000)
    ng.comm.reset(group)
    return outcome


@worlds(kernels=(2,))
@pytest.mark.parametrize("setting", ["max_sms", "symmetric"])
def test_ranks_must_agree_on_what_the_kernels_rely_on(world, setting):
    for outcome in world.run(differ_in_setting, inputs(world), setting=setting):
        assert_failed(outcome, "ranks 0 and 1", setting)


def allocate_by_rank(group):
    with pytest.raises(ng.comm.CommError, match=r"rank 1 called ng.comm.empty of torch.float32 \(5,\), but"):
        ng.comm.empty(4 + group.rank(), group=group)


@BOTH
def test_symmetric_tensors_must_have_one_shape(world):
    world.run(allocate_by_rank, [()] * world.size)


def overlapping_groups_then_a_death(group, x, *, timeout):
    """Each pair's first call comes right after its memory is made, with one rank delayed."""
    rank, sums = group.rank(), []
    pairs, unused = [dist.new_group(members) for members in ([0, 1], [0, 2])], dist.new_group([0, 1, 2])
    with torch.inference_mode():
        shared = as_symmetric(x, group)
    for pair in (pair for pair in pairs if not isinstance(pair, int)):
        time.sleep(0.2 * (rank != 0))
        sums.append(ng.comm.all_reduce(shared, group=pair))
    ng.comm.all_reduce(x, group=group)
    ng.comm.check(group)
    dist.barrier()
    if rank == 2:
        os._exit(0)
    ng.comm.configure(group, timeout=timeout)
    ng.comm.configure(unused, timeout=0.3)
    started = time.monotonic()
    outcomes = [attempt("all_reduce", x, each) for each in (group, unused)]
    ng.comm.check = lambda group: None
    return sums, outcomes, time.monotonic() - started


@pytest.mark.parametrize(("kind", "timeout"), [("kernels", 0.3), ("distributed", 60)])
def test_groups_keep_apart_and_a_dead_rank_is_named(kind, timeout):
    """A kernel can only time out, but hosts see the connection break."""
    xs = draw(3, 64)
    with ranks.Processes(3) as pool:
        first, second, _ = pool.world(3, kind).run(
            overlapping_groups_then_a_death, [(x,) for x in xs], timeout=timeout
        )
    assert torch.equal(torch.stack(first[0]), torch.stack([xs[0] + xs[1], xs[0] + xs[2]]))
    assert torch.equal(second[0][0], first[0][0])
    for outcome in (*first[1], *second[1]):
        assert_failed(outcome, "rank 2 of the group did not arrive")
    assert max(first[2], second[2]) < 30
