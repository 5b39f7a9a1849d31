import pytest
import torch
from torch.utils._pytree import tree_leaves

from narrowgauge import suite
from support.collectives import draw
from support.compare import assert_all_near, assert_all_same, assert_near
from support.ranks import worlds
from support.suite import call, drawn, recorded

RECORDED = """
    1_allreduce 2_allgather 3_broadcast 4_reduce 5_scatter 6_gather 7_reducescatter 8_alltoall
    11_allgather_gemm_AT 12_allgather_gemm 13_gemm_allreduce 14_gemm_allgather 15_combined_sharded_gemms
    16_gemm_reducescatter 17_rope_allgather 18_tp_rms_norm 41_zero1_optimizer_shard
    42_zero2_optimizer_shard_grad 45_reducescatter_fused_rmsnorm 52_fp8_reduce_scatter_grads
    52_fp8_reduce_scatter_grads__history 53_fp8_allgather_params 53_fp8_allgather_params__history
    86_tp_muon_orthogonalization
"""
BOTH = pytest.mark.parametrize("which", ["reference", "solution"])


@worlds(distributed=(2,))
@BOTH
@pytest.mark.parametrize("name", RECORDED.split())
def test_they_match_the_recorded_outputs(world, name, which):
    (arguments, outputs), number = recorded(name), int(name.partition("_")[0])
    results = world.run(call, arguments, number=number, which=which)
    tolerance = 0 if number in (2, 3, 5, 6, 8, 53) else 0.03 if (number, which) == (86, "solution") else 0.01
    for result, wanted, own in zip(results, outputs, arguments, strict=True):
        for got, want in zip(tree_leaves(result), wanted, strict=True):
            # What problem 4 returns away from the root was not recorded.
            want = own[0] if want is None else want
            assert got.dtype == want.dtype
            assert_near(got, want, tolerance)


@worlds(distributed=(2,))
@BOTH
def test_sequences_interleave(world, which):
    arguments = drawn(34, world.size)
    want = torch.cat([x for x, _ in arguments], 1)
    assert_all_same(world.run(call, arguments, number=34, which=which), [want] * world.size)


@worlds(distributed=(2,))
@BOTH
@pytest.mark.parametrize("number", [37, 38])
def test_the_sequences_dimension_may_count_from_the_end(world, number, which):
    arguments = drawn(number, world.size)
    from_the_end = [(x, seq_dim - x.dim(), *rest) for x, seq_dim, *rest in arguments]
    want, got = (world.run(call, each, number=number, which=which) for each in (arguments, from_the_end))
    assert_all_same(got, want)


@worlds(distributed=(2,))
def test_sinkhorns_factors_stay_finite_over_many_iterations(world):
    arguments = [(*own[:3], 100) for own in drawn(80, world.size)]
    want, got = (world.run(call, arguments, number=80, which=each) for each in ("reference", "solution"))
    assert_all_near(got, want, 1e-5)


@worlds(distributed=(2,))
def test_a_sum_that_the_ranks_do_not_divide_reaches_its_root(world):
    xs = draw(2, 3, 5)
    got = world.run(call, [(x, 1) for x in xs], number=4, which="solution")
    assert_all_same(got, [xs[0], xs[0] + xs[1]])


def through_int8(x, block_size):
    blocks = x.double().split(block_size)
    steps = [block.abs().max().clamp(min=1e-8) / 127 for block in blocks]
    return torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)])


@worlds(distributed=(2,))
@BOTH
@pytest.mark.parametrize("block_size", [128, 50])
def test_the_int8_mean_is_rounded_twice(world, which, block_size):
    xs, tolerance = [x for x, _ in drawn(44, 2)], suite.problem(44).rules.tolerances[0]
    once = sum(through_int8(x, block_size) for x in xs) / 2
    twice = through_int8(once, block_size)
    got = world.run(call, [(x, block_size) for x in xs], number=44, which=which)
    assert_all_near(got, [twice, twice], tolerance)
    for wrong in (once, sum(xs) / 2):
        assert (wrong - twice).norm() > 3 * tolerance * twice.norm()


@worlds(distributed=(2,))
def test_muons_tolerance_admits_bfloat16_and_no_shortcut(world):
    arguments, problem = drawn(86, 2), suite.problem(86)
    tolerance = problem.rules.tolerances[0]
    want = world.run(call, arguments, number=86, which="reference")
    assert_all_near(world.run(call, arguments, number=86, which="solution"), want, tolerance / 1.5)
    shorter = world.run(call, [(own[0], 4) for own in arguments], number=86, which="reference")
    alone = world.run(call, [arguments[0], (arguments[1][0] * 0,)], number=86, which="reference")
    for wrong in (shorter[0], alone[0]):
        assert (wrong - want[0]).norm() > 3 * tolerance * want[0].norm()


@worlds(kernels=(2,))
@pytest.mark.parametrize(
    ("number", "shapes", "others"),
    [
        (17, [(2, 37, 3, 12), (2, 37, 1, 12), (2, 37, 12), (2, 37, 12)], ()),
        (18, [(3, 4100), (4100,)], (0.5,)),
        (52, [(2 * 9001,), (1,)], ()),
        (53, [(9001,), (1030,)], ()),
    ],
)
def test_the_solutions_own_kernels_take_odd_sizes(world, number, shapes, others):
    columns = [draw(world.size, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    arguments = [(*own, *others) for own in zip(*columns, strict=True)]
    want, got = (world.run(call, arguments, number=number, which=each) for each in ("reference", "solution"))
    # In 52 a GPU fuses the products with their sum, which may round a few results the other way.
    assert_all_near(tree_leaves(got), tree_leaves(want), {17: 5e-3, 18: 1e-3, 52: 1e-3}.get(number, 1e-4))
    assert world.launches
